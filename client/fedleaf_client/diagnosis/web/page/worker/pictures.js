// The pictures that are kept of a photo. They are drawn afresh, so none has the photo's tags, such as its position.
import { JPEG_REDUCTIONS } from "./photo.js";

const COPY_SIDE = 2048;
const THUMBNAIL_SIDE = 192;
const HEAT_SIDE = 480;
const TINT = [255, 0, 200];

// A white canvas to draw on.
export function canvasOf(width, height) {
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  return context;
}

function within(picture, side) {
  const zoom = Math.min(1, side / Math.max(picture.width, picture.height));
  const context = canvasOf(Math.ceil(zoom * picture.width), Math.ceil(zoom * picture.height));
  context.imageSmoothingQuality = "medium";
  context.drawImage(picture, 0, 0, context.canvas.width, context.canvas.height);
  return context;
}

function jpeg({ canvas }, quality) {
  return canvas.convertToBlob({ type: "image/jpeg", quality });
}

// The { copy, thumbnail } of a photo. Rejects if this browser cannot read it.
export async function copyOf(photo) {
  const longest = photo.jpegSize && Math.max(photo.jpegSize.width, photo.jpegSize.height);
  const reduction = JPEG_REDUCTIONS.find((candidate) => longest / candidate <= COPY_SIDE) ?? JPEG_REDUCTIONS.at(-1);
  const bitmap = (longest && (await photo.draft(reduction))) || (await photo.whole());
  const copy = await jpeg(within(bitmap, COPY_SIDE), 0.9);
  return { copy, thumbnail: await jpeg(within(photo.smallest, THUMBNAIL_SIDE), 0.8) };
}

// The photo, dimmed but for what speaks for the answer, which is outlined and tinted in a colour that no leaf has.
export function heatMapOf(bitmap, heat, cells) {
  const context = within(bitmap, HEAT_SIDE);
  const { width, height } = context.canvas;
  const picture = context.getImageData(0, 0, width, height);
  const levels = stretched(heat, cells, width, height);
  const isHot = (at) => levels[at] > 127;
  for (let at = 0; at < levels.length; at += 4) {
    const share = levels[at] / 255;
    const right = (at / 4 + 1) % width ? at + 4 : at;
    const below = at + 4 * width < levels.length ? at + 4 * width : at;
    const isEdge = isHot(at) !== isHot(right) || isHot(at) !== isHot(below);
    for (let colour = 0; colour < 3; colour++) {
      const lit = picture.data[at + colour] * (0.45 + 0.55 * Math.min(2 * share, 1));
      picture.data[at + colour] = isEdge ? 255 : lit + 0.22 * share * (TINT[colour] - lit);
    }
  }
  context.putImageData(picture, 0, 0);
  return jpeg(context, 0.8);
}

// The cells as smooth RGBA pixels, from 0 to 255 for the hottest.
function stretched(heat, cells, width, height) {
  const hottest = Math.max(...heat, 1e-9);
  const levels = Uint8ClampedArray.from([...heat].flatMap((value) => [(255 * value) / hottest, 0, 0, 255]));
  const grid = canvasOf(cells, cells);
  grid.putImageData(new ImageData(levels, cells), 0, 0);
  const context = canvasOf(width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(grid.canvas, 0, 0, width, height);
  return context.getImageData(0, 0, width, height).data;
}
