// The dialog that edits one file. It sends only the changed fields, so the rest of the file stays as it is.
/** @import { Answer, EditCommand } from "../shared/types.d.ts" */
/** @import { Widget } from "../shared/widget.js" */
/** @import { Fields, LibraryServer } from "./types.d.ts" */
import { confirmLeaving, find, findOptional, focusedElement, listen, say } from "../shared/dom.js";
import { upload } from "../transfers.js";
import { FileForm } from "./form.js";

/** @typedef {EditCommand & {kind: string, loaded: Fields, form: FileForm, isSent?: boolean}} Editing */

/**
 * Save the changed fields. Their loaded values go along, so that the server can keep what another tab has saved since.
 * @param {LibraryServer} server @param {Editing} editing @returns {Promise<Answer<{name: string}>>}
 */
async function sendChanges(server, { kind, name, loaded, form }) {
  const changes = name ? form.changes : { ...form.changes, name: form.values.name, text: form.values.text };
  if (name && !Object.keys(changes).length) return { name };
  const intent = {
    kind,
    name,
    changes,
    seen: Object.fromEntries(Object.keys(changes).map((key) => [key, loaded[key]])),
  };
  const answer = await server.save({ ...intent, insist: false });
  if (!answer.question) return answer;
  if (!confirm(answer.question)) return { error: "Not saved. Your text is still here." };
  return server.save({ ...intent, insist: true });
}

/**
 * Run the dialog. Returns a function that opens it: without a `name`, for a new file that starts with `fields`.
 * @param {Widget<LibraryServer>} widget @returns {(kind: string, command: EditCommand) => Promise<void>}
 */
export function editorDialog(widget) {
  const { page, server } = widget;
  const dialog = widget.find("dialog.editor");
  const [sheet, problem] = [find(".sheet", dialog), find(".problem", dialog)];
  /** @type {Editing} */
  let editing;

  const isDirty = () => dialog.open && editing.form.isDirty;

  /** @param {Editing} saving */
  async function save(saving) {
    const { values, picture } = saving.form;
    const focused = focusedElement();
    saving.isSent = sheet.inert = true; // what is typed from now on would not be saved
    const answer = await sendChanges(server, saving);
    sheet.inert = false;
    if (answer.error) {
      saving.isSent = false;
      focused.focus();
      return dialog.open ? say(problem, answer.error) : page.notify(answer.error);
    }
    if (editing === saving) dialog.close();
    const error = picture && (await upload("picture", picture, { character: answer.name })).error;
    const saved = `Saved ${saving.name ? (values.name ?? saving.name) : answer.name}`;
    page.notify(error ? `${saved}, but not its picture. ${error}` : `${saved}.`);
    page.emit("files");
    saving.onSaved?.(answer.name);
  }

  /** @param {Event} event */
  function close(event) {
    event.preventDefault();
    if (!isDirty() || confirm("Discard your changes?")) dialog.close();
  }

  listen(find("form", dialog), "submit", (event) => {
    event.preventDefault();
    if (!editing.isSent) save(editing);
  });
  listen(dialog, "cancel", (event) => event.target === dialog && close(event));
  listen(dialog, "click", (event) => event.target.matches(".close") && close(event));
  confirmLeaving(isDirty);
  return async (kind, { name, fields, onSaved }) => {
    const answer = await server.load({ kind, name });
    if (answer.error) return say(widget.find(".library > .problem"), answer.error);
    if (dialog.open) return; // it was asked for twice, and the user may be typing already
    Object.assign(answer.fields, fields);
    editing = { kind, name, onSaved, loaded: answer.fields, form: new FileForm(widget, kind, answer) };
    sheet.replaceChildren(editing.form.element);
    if (name) findOptional(".file-name", sheet)?.closest("label")?.remove();
    find("h2", dialog).textContent = name ? `Edit ${answer.fields.name}` : `New ${kind}`;
    say(problem, null);
    dialog.showModal();
  };
}
