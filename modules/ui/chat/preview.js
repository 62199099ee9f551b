// "Show prompt": the text that the model would get now, and what fills its context.
const preview = find(".preview");

function drawBar(shown) {
  const parts = Object.entries({ ...shown.parts, "Room for the reply": shown.reply_tokens });
  const whole = Math.max(shown.limit ?? 0, shown.tokens + shown.reply_tokens);
  const [segments, legend] = [[], []];
  parts.forEach(([name, tokens], index) => {
    if (!tokens) return;
    const className = `part-${index}`;
    segments.push(make("span", { className, style: `width: ${(100 * tokens) / whole}%` }));
    legend.push(make("li", { className, textContent: `${name} ${tokens.toLocaleString()}` }));
  });
  if (shown.cached_tokens !== null) {
    legend.push(make("li", { className: "cached", textContent: `Already cached ${shown.cached_tokens.toLocaleString()}` }));
  }
  find(".bar", preview).replaceChildren(...segments);
  find(".bar.thin span", preview).style.width = `${(100 * shown.cached_tokens) / whole}%`;
  find(".legend", preview).replaceChildren(...legend);
}

async function showPrompt() {
  await optionsSaved();
  const shown = await call("preview", { chat, ...question(), settings: settings() });
  showProblem(shown.error);
  if (shown.error) return;
  const isRemote = shown.cached_tokens === null;
  const context = shown.limit ? `, in a context of ${shown.limit.toLocaleString()}` : "";
  find(".total", preview).textContent = `${isRemote ? "About " : ""}${counted(shown.tokens, "token")}${context}`;
  drawBar(shown);
  const remarks = [
    shown.dropped_messages && `Left out to fit the context: the oldest ${counted(shown.dropped_messages, "message")}.`,
    shown.dropped_examples && "Left out to fit the context: the example dialogue.",
    shown.lore.length && `Lore in use: ${shown.lore.join("; ")}.`,
    shown.dropped_lore.length && `Left out to fit the lore budget: ${shown.dropped_lore.join("; ")}.`,
    isRemote && "This is what the model's server is sent.",
  ];
  find(".remarks", preview).replaceChildren(...remarks.filter(Boolean).map((textContent) => make("li", { textContent })));
  find("pre mark", preview).textContent = shown.cached_text;
  find("pre span", preview).textContent = shown.new_text;
  preview.showModal();
}

find(".show-prompt").addEventListener("click", showPrompt);
find(".copy", preview).addEventListener("click", () => copy(find("pre", preview).textContent));
find(".close", preview).addEventListener("click", () => preview.close());
