// For texts in which every character counts: stops and tokens.
const SIGNS = { " ": "␣", "\n": "↵", "\t": "⇥" };

// Nodes that show the text, with a sign for each character that has no ink.
function visible(text) {
  return text.split(/([\p{Z}\p{C}])/u).map((part, index) => {
    if (index % 2 === 0) return part;
    const code = `U+${part.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
    return make("span", { className: "sign", textContent: SIGNS[part] ?? `‹${code}›` });
  });
}

function withChildren(tag, properties, children) {
  const node = make(tag, properties);
  node.append(...children);
  return node;
}
