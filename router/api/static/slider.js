// A replay's time slider.

import { byId, moment, percent, ratio } from "./dom.js";

const slider = byId("slider");
let replay;
let isMoving = false; // by the user's hand, so the gateway does not know its place yet

function chosen() {
  const share = slider.value / slider.max;
  return share < 1 ? replay.start + share * (replay.end - replay.start) : replay.end;
}

function state() {
  const { t, start, end, seeking, reached } = replay;
  const shown = `Replay, at ${moment(t, true)}`;
  if (isMoving) return `Replay, to ${moment(chosen(), true)}`;
  if (seeking == null) return t < end ? `${shown} of ${moment(end)}` : `${shown}, the end`;
  const done = Math.max(0, ratio(reached - start, seeking - start) ?? 0);
  return `${shown}; playing up to ${moment(seeking)}, ${percent(done)}`;
}

// Returns the words for the header.
export function showSlider(status) {
  replay = status;
  const { t, start, end, seeking } = replay;
  slider.hidden = end <= start;
  if (!isMoving) slider.value = slider.max * ratio((seeking ?? t) - start, end - start);
  slider.ariaValueText = moment(chosen());
  return state();
}

export function onSeek(seek) {
  let moves = 0;
  slider.addEventListener("input", () => {
    [isMoving, moves] = [true, moves + 1];
    byId("state").textContent = state();
  });
  slider.addEventListener("change", async () => {
    const ours = moves;
    await seek(chosen());
    if (ours === moves) isMoving = false;
  });
  // A drag that ends where it began makes no change.
  slider.addEventListener("pointerup", () => slider.dispatchEvent(new Event("change")));
}
