// Images as data URLs: from a user's file, and back onto the page.

import { element } from "./dom.js";
import { getImage } from "./store.js";

const MAX_FILE_BYTES = 50 * 2 ** 20;
const MAX_SIDE_PX = 2048;
const MAX_UNCHANGED_BYTES = 2 ** 20; // every later message sends the image again

/** A small PNG or JPEG keeps its bytes. Any other picture that the browser can decode is redrawn as one. */
export async function readImage(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is larger than ${MAX_FILE_BYTES / 2 ** 20} MiB.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read. Use PNG, JPEG or WebP.`);
  });
  const scale = Math.min(1, MAX_SIDE_PX / Math.max(bitmap.width, bitmap.height));
  const isReady = scale === 1 && file.size <= MAX_UNCHANGED_BYTES && ["image/png", "image/jpeg"].includes(file.type);
  const blob = isReady ? file : await redrawn(bitmap, scale, file.type !== "image/jpeg");
  bitmap.close();
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(blob);
  });
}

/** PNG keeps a screenshot's text sharp, but is far too large for a photograph. */
async function redrawn(bitmap, scale, triesPng) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = new OffscreenCanvas(width, height);
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // JPEG would turn what is transparent black
  context.drawImage(bitmap, 0, 0, width, height);
  const png = triesPng && (await canvas.convertToBlob({ type: "image/png" }));
  return png && png.size <= MAX_UNCHANGED_BYTES ? png : canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
}

/** Fills `box` with the images of these ids, each passed through `wrap`, unless it already shows them. */
export function showImages(box, ids, wrap = (image) => image) {
  if (box.dataset.ids === ids.join()) return;
  box.dataset.ids = ids.join();
  box.replaceChildren(...ids.map((id) => wrap(storedImage(id), id)));
}

function storedImage(id) {
  const image = element("img");
  getImage(id).then((stored) => Object.assign(image, stored ? { src: stored.url, alt: stored.name } : { alt: "Lost" }));
  return image;
}
