/**
 * Stop the timer that Gradio's loading screen leaves running. It requests every animation frame, which takes 7% of a
 * core from the model. It reads the clock just before each request, so the id of that request is known.
 */
export async function stopLeftoverTimer() {
  const now = performance.now.bind(performance);
  performance.now = () => {
    if (new Error().stack?.includes("statustracker")) {
      const next = requestAnimationFrame(() => {}) + 1;
      queueMicrotask(() => cancelAnimationFrame(next));
    }
    return now();
  };
  await new Promise(requestAnimationFrame);
  Reflect.deleteProperty(performance, "now");
}
