"""The debug-data operation: find the rows of a log that harm an ALS model."""
