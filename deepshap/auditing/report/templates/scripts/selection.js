// Which images the gallery shows, and in what order.

const allImageIndices = data.names.map((_, imageIndex) => imageIndex); // in order of file name
const POSITION_MASK = 2 ** 22 - 1; // four million images; leaves the eight digits that sort keys have
let selectedImages = [];

const getSelectedModel = () => Math.max(MODEL_TAGS.indexOf(controls.model.value), 0);
const getCorrectFlags = (imageIndex) => modelIndices.map((model) => getValue("correct", imageIndex, model));

function isOnlyCorrect(imageIndex, modelIndex) {
  const flags = getCorrectFlags(imageIndex);
  return flags[modelIndex] && flags[1 - modelIndex] === false;
}

// The options of the "Show" control, as predicates of (imageIndex, modelIndex).
const FILTERS = {
  all: () => true,
  mistakes: (image, model) => getValue("correct", image, model) === false,
  correct: (image, model) => getValue("correct", image, model),
  negative: (image, model) => getValue("net_negative", image, model),
  anyMistake: (image) => getCorrectFlags(image).includes(false),
  different: (image) => getValue("prediction", image, 0) !== getValue("prediction", image, 1),
  onlyA: (image) => isOnlyCorrect(image, 0),
  onlyB: (image) => isOnlyCorrect(image, 1),
};

/** Return a function from an image index to a number to sort by, or to null if it has no value. */
function createSortKey(sortName, modelIndex) {
  if (sortName === "prediction") {
    const labels = [...new Set(data.columns[modelIndex].prediction)].sort(collator.compare);
    const ranks = new Map(labels.map((label, rank) => [label, rank]));
    return (image) => ranks.get(getValue("prediction", image, modelIndex));
  }
  if (sortName === "mistakes") {
    return (image) => (FILTERS.mistakes(image, modelIndex) ? -getValue("confidence", image, modelIndex) : null);
  }
  // Any other name is a column's key, after "-" for descending order.
  const sign = sortName.startsWith("-") ? -1 : 1;
  const values = data.columns[modelIndex][sortName.replace(/^-/, "")] ?? [];
  return (image) => (values[image] === null ? null : sign * values[image]);
}

function matchesSearch(pattern, imageIndex) {
  return pattern.test(data.names[imageIndex])
    || data.targets[imageIndex].some((labels) => labels.some((label) => pattern.test(label)))
    || data.columns.some((columns) => pattern.test(columns.prediction[imageIndex])
      || pattern.test(columns.true_class?.[imageIndex] ?? ""));
}

function selectImages() {
  const model = getSelectedModel();
  const pattern = controls.search.value && createSearchPattern(controls.search.value);
  const [trueClass, prediction, explained] = ["truth", "predicted", "explained"].map((name) => controls[name].value);
  const minimum = Number(controls.low.value || -Infinity);
  const maximum = Number(controls.high.value || Infinity);
  const matchesFilter = FILTERS[controls.show.value];
  const confidences = data.columns[model].displayed_confidence ?? [];
  const predicates = [
    (controls.low.value || controls.high.value) && ((image) => minimum <= confidences[image] && confidences[image] <= maximum),
    matchesFilter !== FILTERS.all && ((image) => matchesFilter(image, model)),
    trueClass && ((image) => trueClass === getTrueClass(image, model)),
    prediction && ((image) => prediction === getValue("prediction", image, model)),
    explained && ((image) => explained === data.targets[image][0].join(" rather than ")),
    pattern && ((image) => matchesSearch(pattern, image)),
  ];
  selectedImages = getSubsetImages(data.subsets[controls.subset.value]);
  for (const predicate of predicates.filter(Boolean)) selectedImages = selectedImages.filter(predicate);
  if (controls.sort.value !== "name") selectedImages = sortImages(selectedImages, createSortKey(controls.sort.value, model));
}

/** Return the images of a subset in order of file name. A subset lists its images, or names its complement. */
function getSubsetImages(subset) {
  if (!subset?.complement) return subset?.images ?? allImageIndices;
  const excluded = new Set(data.subsets[subset.complement]?.images);
  return allImageIndices.filter((image) => !excluded.has(image));
}

/**
 * Sort `images` stably by key, with missing keys last. Each image's position replaces the lowest bits of its
 * key, so that the native sort of a typed array applies, which is several times faster than a comparator.
 */
function sortImages(images, getSortKey) {
  const keys = new Float64Array(images.length);
  const words = new Int32Array(keys.buffer); // little-endian: a key's low word comes first
  // A negative number decreases as its bits increase, so its position is stored inverted.
  const getSignMask = (position) => words[2 * position + 1] >> 31;
  for (let position = 0; position < keys.length; position++) {
    keys[position] = (getSortKey(images[position]) ?? Number.MAX_VALUE) || 0; // −0 equals 0
    words[2 * position] = (words[2 * position] & ~POSITION_MASK) | ((position ^ getSignMask(position)) & POSITION_MASK);
  }
  keys.sort();
  return images.map((_, rank) => images[(words[2 * rank] ^ getSignMask(rank)) & POSITION_MASK]);
}

function fillClassOptions(select, getLabel) {
  const counts = new Map();
  for (const label of allImageIndices.map(getLabel)) {
    if (label) counts.set(label, (counts.get(label) ?? 0) + 1);
  }
  const labels = [...counts.keys()].sort(collator.compare);
  select.replaceChildren(new Option("All", ""),
    ...labels.map((label) => new Option(`${label} (${formatCount(counts.get(label))})`, label)));
}
