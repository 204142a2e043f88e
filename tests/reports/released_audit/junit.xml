<?xml version='1.0' encoding='utf-8'?>
<testsuites tests="1" failures="0" errors="1" name="seqaudit">
  <testsuite name="seqaudit" time="0.067" tests="1" failures="0" errors="1">
    <properties>
      <property name="verdict" value="not_gated" />
      <property name="model" value="trained sasrec" />
      <property name="model_sha256" value="5c98b77b5587b60833cfc1526cd9605d131df9ad5e72245da9a0b5f69c27ee31" />
      <property name="data_sha256" value="ebdb163ffce7c4e9b5b450b581f3802fbe6f9de99d7087c81bda100e469c37be" />
      <property name="users" value="30" />
      <property name="version" value="0.1.0" />
    </properties>
    <testcase classname="seqaudit.audit" name="verdict">
      <error type="not_gated" message="No limit and no baseline were given, so nothing was judged. It is not a pass.">No limit and no baseline were given, so nothing was judged. It is not a pass.
With at most 1 edit to each history, the quality of the top 10 (NDCG) goes from 0.671 to 0.202, a loss of 70%.
No target was audited, so nothing is known about promoting an item.
Outside the stated threat, on 30 users, appending one freely chosen item takes 100% of NDCG.
At most 1 edit (substitute) in the model's window. A planted item must have similarity 0.5 or more to a real one. Exact and certified results hold for this threat alone.
Of 17 users certified against 1 edit, one freely chosen appended item robs 17, and with a seen-item filter the stated threat robs 17.</error>
    </testcase>
  </testsuite>
</testsuites>
