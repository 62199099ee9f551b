// Gradio's loading screen leaves a timer behind that asks for every frame, which takes 7% of a core from the model.
// The timer reads the clock and then asks for its next frame, whose number is therefore known.
async function stopLeftoverTimer() {
  const now = performance.now.bind(performance);
  performance.now = () => {
    if (new Error().stack.includes("statustracker")) {
      const next = requestAnimationFrame(() => {}) + 1;
      queueMicrotask(() => cancelAnimationFrame(next));
    }
    return now();
  };
  await new Promise(requestAnimationFrame);
  delete performance.now;
}

setTimeout(stopLeftoverTimer, 1000);
