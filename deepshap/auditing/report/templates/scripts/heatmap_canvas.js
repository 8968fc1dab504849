// Draws a heatmap over a thumbnail in the colours of deepshap.plot.
//
// A script cannot read the pixels of a file:// image, so the canvas does the blending: each level
// of the palette has a gain and an offset, and a pixel becomes offset + (1 − offset) * gain * grey.
// It uses only blend modes that PDF has, because Chromium prints a canvas by replaying its calls.

const MAX_LEVEL = 127;
const MIN_ASPECT_RATIO = 1 / 3; // a narrower image is stretched, as in deepshap.plot
const MAX_PIXELATED_SIDE = 100; // a smaller thumbnail is enlarged without interpolation
const HATCH_PERIOD = 12;
const PLAIN_GREY = "#ebebeb"; // as beneath the legend

const packPixels = (colours) => new Uint32Array(Uint8Array.from(colours.flatMap((rgb) => [...rgb, 255])).buffer);
const paletteLayers = [["multiply", packPixels(data.palette.gains)], ["screen", packPixels(data.palette.offsets)]];
const layerCanvas = createElement("canvas");

// The option keeps canvases in main memory, of which hundreds of printed cards need less.
const getContext = (canvas) => canvas.getContext("2d", { willReadFrequently: true });

/** Resize `canvas` so that its longer side is `size` pixels, and draw the thumbnail in colour. */
function drawThumbnail(canvas, thumbnail, size) {
  const longerSide = Math.max(thumbnail.width, thumbnail.height);
  [canvas.width, canvas.height] = [thumbnail.width, thumbnail.height]
    .map((side) => Math.round(size * Math.max(side / longerSide, MIN_ASPECT_RATIO)));
  const context = getContext(canvas);
  context.imageSmoothingEnabled = longerSide > MAX_PIXELATED_SIDE;
  context.drawImage(thumbnail, 0, 0, canvas.width, canvas.height);
}

/** For each of `pixelCount` pixels along an axis, return its fractional index among `cellCount` cells. */
function getCellPositions(pixelCount, cellCount) {
  return Float32Array.from({ length: pixelCount }, (_, pixel) => {
    const position = Math.min(Math.max(((pixel + 0.5) * cellCount) / pixelCount - 0.5, 0), cellCount - 1);
    return data.isInterpolated ? position : Math.round(position);
  });
}

/** Resample a square heatmap bilinearly, and return each pixel's palette index on a scale of ±`limit`. */
function computePaletteIndices({ levels, peak }, limit, width, height) {
  const bytes = atob(levels);
  const cells = new Int8Array(bytes.length).map((_, index) => bytes.charCodeAt(index));
  const side = Math.sqrt(cells.length);
  const scale = peak / (limit || 1);
  const columns = getCellPositions(width, side);
  const indices = new Uint8Array(width * height);
  getCellPositions(height, side).forEach((row, y) => {
    const upperRow = Math.floor(row) * side;
    const lowerRow = Math.ceil(row) * side;
    for (let x = 0; x < width; x++) {
      const left = Math.floor(columns[x]);
      const right = Math.ceil(columns[x]);
      const weight = columns[x] - left;
      const upper = cells[upperRow + left] * (1 - weight) + cells[upperRow + right] * weight;
      const lower = cells[lowerRow + left] * (1 - weight) + cells[lowerRow + right] * weight;
      const level = scale * (upper + (lower - upper) * (row - Math.floor(row)));
      indices[y * width + x] = Math.round(Math.min(Math.max(level, -MAX_LEVEL), MAX_LEVEL)) + MAX_LEVEL;
    }
  });
  return indices;
}

/** Replace the image on `canvas` by its grey version under `heatmap`, which covers `heatmap.box`. */
function drawHeatmap(canvas, heatmap, limit) {
  const [left, top, right, bottom] = (heatmap.box ?? [0, 0, 1, 1])
    .map((edge, index) => Math.round(edge * (index % 2 ? canvas.height : canvas.width)));
  const [width, height] = [Math.max(right - left, 1), Math.max(bottom - top, 1)];
  const indices = computePaletteIndices(heatmap, limit, width, height);
  const context = getContext(canvas);
  context.save();
  context.globalCompositeOperation = "saturation"; // with black, this keeps only the luma
  context.fillRect(0, 0, canvas.width, canvas.height);
  Object.assign(layerCanvas, { width, height });
  const layer = new ImageData(width, height);
  const layerPixels = new Uint32Array(layer.data.buffer);
  for (const [operation, colours] of paletteLayers) {
    for (let pixel = 0; pixel < indices.length; pixel++) layerPixels[pixel] = colours[indices[pixel]];
    getContext(layerCanvas).putImageData(layer, 0, 0);
    context.globalCompositeOperation = operation;
    context.drawImage(layerCanvas, left, top);
  }
  context.restore();
  if (heatmap.box) hatchMargin(context, [left, top, width, height]);
}

/** Fade and hatch the part of the image outside `rectangle`. */
function hatchMargin(context, rectangle) {
  const { width, height } = context.canvas;
  context.save();
  context.beginPath();
  context.rect(0, 0, width, height);
  context.rect(...rectangle);
  context.clip("evenodd");
  context.fillStyle = "#ffffffa0";
  context.fillRect(0, 0, width, height);
  context.beginPath();
  for (let offset = 0; offset < width + height; offset += HATCH_PERIOD) {
    context.moveTo(offset, 0);
    context.lineTo(0, offset);
  }
  context.strokeStyle = "#00000040";
  context.stroke();
  context.restore();
}

/** Return a square canvas of `size` pixels with `heatmap` over plain grey. */
function createPlainHeatmap(heatmap, limit, size) {
  const canvas = createElement("canvas", { width: size, height: size });
  const context = getContext(canvas);
  context.fillStyle = PLAIN_GREY;
  context.fillRect(0, 0, size, size);
  drawHeatmap(canvas, heatmap, limit);
  return canvas;
}

function createLegend(lowText, highText) {
  return createSpan("legend", createSpan("", lowText), createElement("i", { className: "ramp" }), createSpan("", highText));
}
