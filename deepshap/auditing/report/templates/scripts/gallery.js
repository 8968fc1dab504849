// The gallery holds only the cards near the viewport, so its cost does not grow with the image count.

const CARD_CANVAS_SIZE = 224;
const OVERSCAN_ROWS = 1;
const MAX_NAME_LENGTH = isComparison ? 84 : 50; // what two lines hold
const MAX_PRINTED_CARDS = 500;
const PREFETCH_DELAY_MS = 1000;

const galleryWindow = getElement("gallery-window");
const gallery = getElement("gallery");
const hasTrueClasses = data.columns.some((columns) => columns.true_class);
const hasMasks = data.columns.some((columns) => columns.inside);
const cards = new Map(); // those in the document, by position in `selectedImages`
let printPreviews = new Map(); // by image index
let isPrinting = false;

/** Return the index of the target whose heatmap a model's side of a card shows. */
function getDefaultTarget(imageIndex, modelIndex) {
  if (controls.display.value !== "own") return 0;
  const prediction = getValue("prediction", imageIndex, modelIndex);
  return Math.max(data.targets[imageIndex].findIndex(([label]) => label === prediction), 0);
}

function createCardLine(className, ...children) {
  return createSpan(`line ${className}`, ...children);
}

/** Return one model's side of a card. Badges stand below the image, where they hide no evidence. */
function createCardSide(imageIndex, modelIndex) {
  const targetIndex = getDefaultTarget(imageIndex, modelIndex);
  const [firstTarget, target] = [0, targetIndex].map((index) => data.targets[imageIndex][index]);
  const isOtherClass = target.length > 1 || target[0] !== getValue("prediction", imageIndex, modelIndex);
  const [inside, area] = ["inside", "area"].map((key) => getValue(key, imageIndex, modelIndex));
  const reading = getValue("reading", imageIndex, modelIndex).replace("softmax ", ""); // the label needs the space
  return createElement("button", { className: "side", onclick: () => openImage(imageIndex, modelIndex) },
    createSpan("frame", createElement("canvas", { width: 0, height: 0 })),
    createCardLine("", createModelTag(modelIndex), createPrediction(imageIndex, modelIndex),
      createSpan("count", reading)),
    createCardLine("small muted",
      getValue("net_negative", imageIndex, modelIndex)
        && createSpan("badge", `net negative${targetIndex ? ` for ${formatTarget(firstTarget)}` : ""}`),
      isOtherClass && createSpan("", `map of ${formatTarget(target)}`)),
    hasMasks && createCardLine("small muted", createSpan("",
      inside === null ? "no mask" : `${Math.round(100 * inside)}% inside, area ${Math.round(100 * area)}%`)));
}

/** Every card has the same lines, so that all rows have the same height. */
function createCard(imageIndex) {
  const name = data.names[imageIndex];
  const trueClass = getTrueClass(imageIndex, 0);
  const agreement = getValue("agreement", imageIndex, 0);
  const card = createElement("article", { className: "card", title: name },
    createSpan("sides", ...modelIndices.map((modelIndex) => createCardSide(imageIndex, modelIndex))),
    createElement("div", { className: "caption", onclick: () => openImage(imageIndex, getSelectedModel()) },
      (hasTrueClasses || isComparison) && createCardLine("small",
        hasTrueClasses && createSpan("", trueClass ? `true: ${shortenLabel(trueClass)}` : "true class unknown"),
        agreement !== null && createSpan("count muted", `agreement ${agreement.toFixed(2).replace("-", "−")}`)),
      createSpan("name small muted", name.length > MAX_NAME_LENGTH ? `…${name.slice(1 - MAX_NAME_LENGTH)}` : name)));
  return card;
}

/** Load the previews of `cardsByImage` and draw them in one frame, since every frame has a fixed cost. */
async function loadAndDrawCards(cardsByImage) {
  const previews = await Promise.all([...cardsByImage.keys()].map(loadPreview));
  [...cardsByImage].forEach(([imageIndex, card], index) => card.isConnected && drawCard(card, imageIndex, previews[index]));
}

function drawCard(card, imageIndex, preview) {
  if (!preview) return;
  card.querySelectorAll("canvas").forEach((canvas, modelIndex) => {
    drawThumbnail(canvas, preview.thumbnails[modelIndex], CARD_CANVAS_SIZE);
    if (controls.display.value === "images") return;
    const heatmap = preview.heatmaps[getDefaultTarget(imageIndex, modelIndex)][modelIndex];
    drawHeatmap(canvas, heatmap, preview.limit);
  });
}

/** Make the document hold the cards from `start` up to `end`. Cards that stay keep the focus. */
function renderCards(start, end) {
  for (const [position, card] of cards) {
    if (position < start || position >= end) {
      card.remove();
      cards.delete(position);
    }
  }
  // In ascending order, so that the shards of the first cards are requested first.
  const undrawnCards = new Map();
  let previousCard = null;
  for (let position = start; position < Math.min(end, selectedImages.length); position++) {
    if (!cards.has(position)) {
      const imageIndex = selectedImages[position];
      const card = createCard(imageIndex);
      cards.set(position, card);
      gallery.insertBefore(card, previousCard ? previousCard.nextSibling : gallery.firstChild);
      if (printPreviews.has(imageIndex)) drawCard(card, imageIndex, printPreviews.get(imageIndex));
      else undrawnCards.set(imageIndex, card);
    }
    previousCard = cards.get(position);
  }
  loadAndDrawCards(undrawnCards);
}

function measureGrid() {
  if (!cards.size) renderCards(0, 1);
  const style = getComputedStyle(gallery);
  const cardHeight = gallery.firstChild?.getBoundingClientRect().height ?? 0;
  return { columnCount: style.gridTemplateColumns.split(" ").length, rowHeight: cardHeight + parseFloat(style.rowGap) };
}

function renderVisibleCards(overscanRows = OVERSCAN_ROWS) {
  if (controls.tab.value !== "gallery" || isPrinting) return;
  const { columnCount, rowHeight } = measureGrid();
  galleryWindow.style.height = `${Math.ceil(selectedImages.length / columnCount) * rowHeight}px`;
  const { top } = galleryWindow.getBoundingClientRect();
  const startRow = Math.max(Math.floor(-top / rowHeight) - overscanRows, 0);
  const endRow = Math.max(Math.ceil((innerHeight - top) / rowHeight), startRow) + overscanRows;
  galleryWindow.style.paddingTop = `${startRow * rowHeight}px`;
  renderCards(startRow * columnCount, endRow * columnCount);
}

/** After a pause, add the rows beside the viewport and load what printing needs, which cannot wait for a shard. */
async function prefetchPreviews() {
  const previews = printPreviews;
  await new Promise((resolve) => { setTimeout(resolve, PREFETCH_DELAY_MS); });
  if (previews === printPreviews) renderVisibleCards();
  for (const imageIndex of selectedImages.slice(0, MAX_PRINTED_CARDS)) {
    if (previews !== printPreviews) return; // the selection has changed
    previews.set(imageIndex, await loadPreview(imageIndex));
  }
  if (previews === printPreviews) gallery.dataset.printable = "true";
}

function resetGallery() {
  selectImages();
  const count = selectedImages.length;
  getElement("count").textContent = `${formatCount(count)} of ${formatCount(data.names.length)}`;
  getElement("no-match").hidden = count > 0;
  getElement("print-note").textContent = `Printed: ${formatCount(Math.min(count, MAX_PRINTED_CARDS))} of `
    + `${formatCount(count)} matching images, from ${formatCount(data.names.length)} in the report.`;
  const chipText = data.subsets[controls.subset.value]?.title
    ?? (controls.explained.value && `heatmaps of ${controls.explained.value}`);
  Object.assign(getElement("chip"), { hidden: !chipText, textContent: `${chipText} ✕` });
  printPreviews = new Map();
  delete gallery.dataset.printable;
  renderCards(0, 0);
  renderVisibleCards(0);
  if (controls.tab.value === "gallery") prefetchPreviews();
}

/** Scroll an image's card into view if necessary, and focus one model's side of it. */
function focusCard(imageIndex, modelIndex) {
  const position = selectedImages.indexOf(imageIndex);
  if (position < 0 || controls.tab.value !== "gallery") return;
  if (!cards.has(position)) {
    const { columnCount, rowHeight } = measureGrid();
    const rowTop = galleryWindow.getBoundingClientRect().top + Math.floor(position / columnCount) * rowHeight;
    scrollBy(0, rowTop - innerHeight / 3);
    renderVisibleCards();
  }
  cards.get(position).querySelectorAll(".side")[modelIndex].focus();
}

for (const type of ["scroll", "resize"]) addEventListener(type, () => renderVisibleCards());
gallery.addEventListener("focusin", () => renderVisibleCards()); // the Tab key needs a next card
addEventListener("beforeprint", () => {
  isPrinting = true;
  if (controls.tab.value === "gallery") renderCards(0, MAX_PRINTED_CARDS);
});
addEventListener("afterprint", () => {
  isPrinting = false;
  renderVisibleCards();
});
