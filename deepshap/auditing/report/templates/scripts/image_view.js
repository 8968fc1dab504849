// The dialog that shows one image. Its state is the URL fragment's `image`, `target` and `map`.

const VIEW_CANVAS_SIZE = 640;
const DIFFERENCE = "difference";
const dialog = getElement("image-view");
let viewState = null;

function createFactRows(imageIndex, preview) {
  const trueClass = getTrueClass(imageIndex, 0);
  const rows = [
    isComparison && ["", ...modelIndices.map(createModelTag)],
    ["Prediction", ...modelIndices.map((modelIndex) => createPrediction(imageIndex, modelIndex))],
    trueClass && ["True class", shortenLabel(trueClass)],
    ...preview.facts,
  ];
  return rows.filter(Boolean).map(([title, ...cells]) => createElement("tr", {},
    createElement("th", {}, title),
    ...cells.map((cell) => createElement("td", { colSpan: modelIndices.length / cells.length }, cell))));
}

function createHeatmapButtons({ imageIndex, targetIndex, map }) {
  const createButton = (text, buttonTarget, buttonMap) => createElement("button", {
    ariaPressed: buttonTarget === targetIndex && buttonMap === map,
    onclick: () => {
      navigate({ image: data.names[imageIndex], target: String(buttonTarget), map: buttonMap }, "replace");
      getElement("heatmap-buttons").querySelector("[aria-pressed=true]").focus();
    },
  }, text);
  const targets = data.targets[imageIndex].map(formatTarget);
  if (!isComparison) {
    return [createElement("h3", {}, "Heatmap of"), ...targets.map((text, index) => createButton(text, index, "A"))];
  }
  return targets.flatMap((text, index) => [
    createElement("h3", {}, `Heatmap of ${text}`),
    createElement("div", {},
      createButton("A", index, "A"), createButton("B", index, "B"), createButton("A − B", index, DIFFERENCE)),
  ]);
}

function drawImageView({ imageIndex, modelIndex, targetIndex, map }, preview) {
  const isDifference = map === DIFFERENCE;
  const overlay = getElement("overlay");
  for (const canvas of [getElement("thumbnail"), overlay]) {
    drawThumbnail(canvas, preview.thumbnails[modelIndex], VIEW_CANVAS_SIZE);
  }
  // A target's heatmaps are A, B and A − B, in this order.
  drawHeatmap(overlay, preview.heatmaps[targetIndex][isDifference ? 2 : modelIndex], preview.limit);
  getElement("wipe").style.setProperty("--aspect-ratio", overlay.width / overlay.height);

  const limit = formatNumber(preview.limit);
  const [lowText, highText] = isDifference ? ["higher for B", "higher for A"] : ["lowers the score", "raises it"];
  getElement("scale").replaceChildren(
    createLegend(`${lowText} −${limit}`, `+${limit} ${highText}`),
    createSpan("muted", `${isDifference ? "difference in " : ""}${preview.unit}`));
  getElement("facts").replaceChildren(...createFactRows(imageIndex, preview));
  getElement("files").replaceChildren(...preview.files.map(([text, href]) => createElement("a", { href }, text)));
  getElement("command-help").hidden = !preview.command;
  getElement("command").textContent = preview.command;
}

function showImage(imageIndex, parameters) {
  const map = isComparison && ["B", DIFFERENCE].includes(parameters.get("map")) ? parameters.get("map") : "A";
  const modelIndex = Number(map === "B");
  const targets = data.targets[imageIndex];
  const targetIndex = targets.findIndex((_, index) => String(index) === parameters.get("target"));
  const state = { imageIndex, map, modelIndex };
  state.targetIndex = targetIndex < 0 ? getDefaultTarget(imageIndex, modelIndex) : targetIndex;
  viewState = state;

  const position = selectedImages.indexOf(imageIndex);
  getElement("title").textContent = data.names[imageIndex];
  getElement("position").textContent = position < 0 ? "" : `${formatCount(position + 1)} / ${formatCount(selectedImages.length)}`;
  getElement("heatmap-buttons").replaceChildren(...createHeatmapButtons(state));
  const source = map === DIFFERENCE ? ["A − B"] : [createModelTag(modelIndex), ` ${data.titles[modelIndex]}`];
  getElement("heatmap-title").replaceChildren(
    ...(isComparison ? [...source, ": heatmap"] : ["Heatmap"]), ` of ${formatTarget(targets[state.targetIndex])}`);
  dialog.ariaBusy = "true";
  loadPreview(imageIndex).then((preview) => {
    if (state !== viewState || !preview) return;
    drawImageView(state, preview);
    dialog.ariaBusy = "false";
  });
  if (!dialog.open) dialog.showModal();
}

function hideImage() {
  const lastState = viewState;
  viewState = null;
  dialog.close();
  // After the browser has restored the history entry's scroll position.
  if (lastState) setTimeout(() => viewState || focusCard(lastState.imageIndex, lastState.modelIndex));
}

function openImage(imageIndex, modelIndex) {
  navigate({ image: data.names[imageIndex], map: modelIndex ? "B" : "" }, "push", { isImageOpened: true });
}

function showAdjacentImage(offset) {
  const imageIndex = selectedImages[selectedImages.indexOf(viewState.imageIndex) + offset];
  const { target, map } = Object.fromEntries(getUrlParameters());
  if (imageIndex !== undefined) navigate({ image: data.names[imageIndex], target, map }, "replace");
}

function closeImage() {
  if (history.state?.isImageOpened) history.back();
  else navigate({}, "replace");
}

getElement("previous").onclick = () => showAdjacentImage(-1);
getElement("next").onclick = () => showAdjacentImage(1);
getElement("close").onclick = closeImage;
dialog.addEventListener("click", ({ target }) => target === dialog && closeImage());
dialog.addEventListener("close", () => viewState && !dialog.open && closeImage()); // Escape
getElement("divider").oninput = ({ target }) => getElement("wipe").style.setProperty("--divider", `${target.value}%`);
getElement("divider").onpointerup = () => getElement("next").focus(); // the arrow keys change the image again
addEventListener("keydown", ({ key, target, altKey, metaKey }) => {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (offset && viewState && !altKey && !metaKey && target.id !== "divider") showAdjacentImage(offset);
});
