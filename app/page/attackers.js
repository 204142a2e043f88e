// The choice of attacker: presets for the threat's fields, which stay editable.

import { createElement } from "./dom.js";

const ATTACKERS = [
  { title: "Rewrites past events", description: "Can read and change each victim's history.", values: {} },
  {
    title: "Adds views",
    description: "Knows each victim's history, and can make them view any item.",
    values: { edits: ["append"], min_similarity: -1 },
  },
  {
    title: "One payload for everyone",
    description: "Knows no history, and makes every user view the same items.",
    values: { universal: true },
  },
];
const PRESET_NAMES = ["edits", "min_similarity", "nearest", "universal"];

// Returns {element, refresh}. `refresh` selects the attacker that the fields describe, if there is one.
export function createAttackerChoice(fields) {
  const names = PRESET_NAMES.filter((name) => name in fields);
  const attackers = ATTACKERS.filter(({ values }) => Object.keys(values).every((name) => name in fields));
  const radios = attackers.map(({ values }) => {
    const onchange = () => names.forEach((name) => fields[name].setValue(values[name]));
    return createElement("input", { type: "radio", name: "attacker", onchange });
  });
  const refresh = () => {
    for (const [index, { values }] of attackers.entries()) {
      const comparedNames = values.universal ? ["universal"] : names; // it overrides the other fields
      radios[index].checked = comparedNames.every((name) => String(fields[name].getValue()) === String(values[name]));
    }
  };
  for (const name of names) fields[name].element.addEventListener("change", refresh);
  const labels = attackers.map(({ title, description }, index) =>
    createElement("label", {}, radios[index], createElement("b", {}, title), createElement("small", {}, description)),
  );
  return {
    element: createElement("div", { class: "choices", role: "radiogroup", "aria-label": "Attacker" }, labels),
    refresh,
  };
}
