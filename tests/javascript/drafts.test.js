import assert from "node:assert/strict";
import test from "node:test";
import { chooseDraft, draftKey } from "../../modules/ui/chat/drafts.js";
import { forSeeds } from "./typing.js";

test("a tab gets its own draft back, or else the chat's newest, and never another chat's or folder's", () => {
  forSeeds((random) => {
    const owner = () => ({
      folder: random.pick(["f", "f1"]),
      chat: random.pick([1, 11]),
      tab: random.pick(["1", "12", "3"]),
    });
    const stored = new Map(
      Array.from({ length: random.upTo(8) }, owner).map((each) => [
        draftKey(each),
        { ...each, time: random.upTo(1e9) },
      ]),
    );
    const asking = { ...owner(), ...random.pick([{}, { tab: null }]) };
    const ofChat = [...stored.values()].filter(({ folder, chat }) => folder === asking.folder && chat === asking.chat);
    const newest = Math.max(...ofChat.map(({ time }) => time));
    const expected = ofChat.find(({ tab }) => tab === asking.tab) ?? ofChat.find(({ time }) => time === newest);
    const keys = [...stored.keys(), "tokenloom.tab", "tokenloom.edits.f.notebook.1"];
    assert.equal(stored.get(chooseDraft(keys, (key) => stored.get(key).time, asking)), expected);
  });
});

test("a draft whose key names no folder is found too", () => {
  const keys = ["tokenloom.draft.11", "tokenloom.draft.1"];
  assert.equal(
    chooseDraft(keys, () => 0, { folder: "f", chat: 1, tab: null }),
    "tokenloom.draft.1",
  );
});
