// Loads thumbnails and heatmaps. Heatmap shards are script files, since file:// URLs block fetch().

const MAX_CACHED_SHARDS = 96;
const shardCache = new Map(); // promises by shard index, least recently used first

function loadShard(shardIndex) {
  const shard = shardCache.get(shardIndex) ?? new Promise((resolve, reject) => {
    const script = createElement("script", {
      src: `${data.directory}/shard-${shardIndex}.js`,
      onload: () => resolve(script.previews), // the shard assigns document.currentScript.previews
      onerror: () => reject(new Error(`${script.src} is missing`)),
    });
    document.head.append(script);
    script.remove(); // it still runs
  });
  shardCache.delete(shardIndex);
  shardCache.set(shardIndex, shard);
  if (shardCache.size > MAX_CACHED_SHARDS) shardCache.delete(shardCache.keys().next().value);
  return shard;
}

function loadImage(url) {
  return new Promise((resolve, reject) => {
    const image = createElement("img", { onload: () => resolve(image), onerror: reject, src: url });
  });
}

/** Resolve to an image's entry in its shard with its thumbnails loaded, or to null if a file is missing. */
async function loadPreview(imageIndex) {
  try {
    const preview = (await loadShard(Math.floor(imageIndex / data.shardSize)))[imageIndex % data.shardSize];
    return { ...preview, thumbnails: await Promise.all(preview.thumbnails.map(loadImage)) };
  } catch {
    getElement("missing-files").hidden = false;
    return null;
  }
}
