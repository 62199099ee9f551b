/** @import { Widget } from "../shared/widget.js" */
import { childrenOf, findOptional, listen, make } from "../shared/dom.js";
import { showBeside } from "../shared/popovers.js";

/**
 * Run the combobox of presets. Returns a function that redraws its list, if that is open.
 * @param {Widget<unknown>} widget @param {() => string[]} names @param {(preset: string) => unknown} onPick
 */
export function presetPicker({ page, find }, names, onPick) {
  const [picker, list] = [find("input[role=combobox]"), find("[role=listbox]")];
  const isOpen = () => picker.ariaExpanded === "true";

  /** @param {Element} option */
  function pointAt(option) {
    for (const each of childrenOf(list)) each.ariaSelected = String(each === option);
    picker.setAttribute("aria-activedescendant", option.id);
    option.scrollIntoView({ block: "nearest" });
  }

  function close() {
    picker.ariaExpanded = "false";
    list.hidePopover();
  }

  function open() {
    const options = names().map((name, index) => {
      const onclick = () => {
        close();
        onPick(name);
      };
      return make("div", { id: `preset-${index}`, role: "option", onclick }, name);
    });
    picker.ariaExpanded = "true";
    list.replaceChildren(...options);
    list.style.width = `${picker.offsetWidth}px`;
    showBeside(list, picker);
    pointAt(options.find((option) => option.textContent === page.settings.preset) ?? options[0]);
  }

  listen(picker, "click", () => (isOpen() ? close() : open()));
  listen(picker, "blur", close);
  listen(list, "mousedown", (event) => event.preventDefault()); // so that the picker keeps the focus
  listen(picker, "keydown", (event) => {
    const here = isOpen() && findOptional("[aria-selected=true]", list);
    if (!["ArrowDown", "ArrowUp", "Enter", " ", here && "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (!here) open();
    else if (event.key === "Escape") close();
    else if (event.key === "ArrowDown") pointAt(here.nextElementSibling ?? here);
    else if (event.key === "ArrowUp") pointAt(here.previousElementSibling ?? here);
    else here.click();
  });
  page.on("settings", () => Object.assign(picker, { value: page.settings.preset ?? "", disabled: false }));
  return () => isOpen() && open();
}
