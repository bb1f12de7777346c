"use strict";

// Every element is made here. `append` takes a string as text, so no data is ever parsed as markup.
function element(tag, attributes = {}, ...children) {
  const made = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children.flat()) made.append(child);
  return made;
}

function dataOf(root) {
  return JSON.parse(root.querySelector("script[type='application/json']").textContent);
}
