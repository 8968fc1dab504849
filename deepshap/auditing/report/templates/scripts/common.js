// Access to the report's data, and DOM helpers.
// File names and labels reach the page only as text nodes and properties, never as markup.

const data = window.reportData;
const modelIndices = data.columns.map((_, modelIndex) => modelIndex);
const isComparison = modelIndices.length > 1;
const collator = new Intl.Collator(undefined, { numeric: true });
const MODEL_TAGS = ["A", "B"];
const MAX_LABEL_LENGTH = 24;

const getElement = (id) => document.getElementById(id);
const controls = getElement("controls").elements;

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children.filter(Boolean));
  return element;
}

const createSpan = (className, ...children) => createElement("span", { className }, ...children);

/** Return the "A" or "B" badge, or null in a report of one model. */
function createModelTag(modelIndex) {
  return isComparison ? createElement("b", { className: "tag" }, MODEL_TAGS[modelIndex]) : null;
}

/** An image is identified by its index in `data.names`. */
function getValue(columnKey, imageIndex, modelIndex) {
  return data.columns[modelIndex][columnKey]?.[imageIndex] ?? null;
}

/** Return the true class by this model's labels or, if it lacks that class, by the other model's. */
function getTrueClass(imageIndex, modelIndex) {
  return getValue("true_class", imageIndex, modelIndex)
    ?? getValue("true_class", imageIndex, modelIndices.length - 1 - modelIndex);
}

/** Cut a long list of synonyms, as ImageNet's labels are, to its first entry. */
function shortenLabel(label) {
  return label.length > MAX_LABEL_LENGTH && !label.includes(" + ") ? label.split(", ")[0] : label;
}

const formatTarget = (labels) => labels.map(shortenLabel).join(" rather than ");
const formatNumber = (value) => String(Number(value.toPrecision(2))).replace("-", "−");
const formatCount = new Intl.NumberFormat("en").format;

/** Return a pattern by which "shower cap" matches "shower_cap" and "Shower-Cap", in either Unicode form. */
function createSearchPattern(query) {
  const source = query.trim().replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/[ _-]+/g, "[ _-]+");
  return new RegExp(`${source.normalize("NFC")}|${source.normalize("NFD")}`, "i");
}

function createGalleryLink(filters, ...children) {
  return createElement("a", { href: `#${new URLSearchParams({ tab: "gallery", ...filters })}` }, ...children);
}

function createPrediction(imageIndex, modelIndex) {
  const isCorrect = getValue("correct", imageIndex, modelIndex);
  const [className, symbol] = { true: ["good", "✓ "], false: ["bad", "✗ "], null: ["", ""] }[isCorrect];
  return createElement("b", { className }, symbol + shortenLabel(getValue("prediction", imageIndex, modelIndex)));
}
