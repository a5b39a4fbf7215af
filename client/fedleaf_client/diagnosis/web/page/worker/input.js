// A photo as the model's input. A canvas would resize it in the browser's own way, and move answers that are close.
// So this takes the steps of decode.py, and tests compare the two.
import { JPEG_REDUCTIONS } from "./photo.js";
import { canvasOf } from "./pictures.js";

const HEADROOM = 1.3;
const MAX_KEPT_PIXELS = 25_000_000;
const MAX_REDUCTION = 16;
const STRIP_PIXELS = 1_000_000;

// RGB bytes, `size` by `size`.
export async function modelInput(photo, size) {
  return squeezedAndTurned(squeezedAndTurned(await smallPixels(photo, size), size), size).pixels;
}

// A JPEG is decoded at a half, a quarter or an eighth if that leaves enough. Other files are reduced only if huge.
async function smallPixels(photo, size) {
  const mostOf = ({ width, height }) => Math.max(1, Math.floor(Math.min(width, height) / Math.round(HEADROOM * size)));
  if (photo.jpegSize) {
    const reduction = JPEG_REDUCTIONS.findLast((candidate) => candidate <= mostOf(photo.jpegSize));
    const draft = await photo.draft(reduction);
    return draft ? reduced(draft, 1) : reduced(await photo.whole(), reduction);
  }
  const whole = await photo.whole();
  return reduced(whole, whole.width * whole.height > MAX_KEPT_PIXELS ? Math.min(mostOf(whole), MAX_REDUCTION) : 1);
}

// The mean of each square of pixels. It reads strip by strip, since phones limit a canvas's size.
function reduced(bitmap, reduction) {
  const width = Math.ceil(bitmap.width / reduction);
  const height = Math.ceil(bitmap.height / reduction);
  const pixels = new Uint8ClampedArray(width * height * 3);
  const stripRows = reduction * Math.ceil(STRIP_PIXELS / bitmap.width / reduction);
  const context = canvasOf(bitmap.width, Math.min(stripRows, bitmap.height));
  for (let top = 0; top < bitmap.height; top += stripRows) {
    context.fillRect(0, 0, bitmap.width, stripRows);
    context.drawImage(bitmap, 0, -top);
    const strip = context.getImageData(0, 0, bitmap.width, Math.min(stripRows, bitmap.height - top));
    averageSquares(strip, reduction, pixels.subarray((top / reduction) * width * 3));
  }
  return { pixels, width, height };
}

function averageSquares({ data, width, height }, side, out) {
  let at = 0;
  for (let top = 0; top < height; top += side) {
    const rows = Math.min(side, height - top);
    for (let left = 0; left < width; left += side) {
      const columns = Math.min(side, width - left);
      let red = 0;
      let green = 0;
      let blue = 0;
      for (let row = top; row < top + rows; row++) {
        const start = 4 * (row * width + left);
        for (let from = start; from < start + 4 * columns; from += 4) {
          red += data[from];
          green += data[from + 1];
          blue += data[from + 2];
        }
      }
      out[at++] = red / (rows * columns);
      out[at++] = green / (rows * columns);
      out[at++] = blue / (rows * columns);
    }
  }
}

// Pillow's bilinear resize along the rows, which then become columns. Done twice, it resizes both ways.
function squeezedAndTurned({ pixels, width, height }, size) {
  const out = new Uint8ClampedArray(size * height * 3);
  for (let column = 0; column < size; column++) {
    const { first, weights } = triangle(column, width, size);
    for (let row = 0; row < height; row++) {
      for (let colour = 0; colour < 3; colour++) {
        const start = 3 * (row * width + first) + colour;
        let sum = 0.5;
        for (let step = 0; step < weights.length; step++) sum += weights[step] * pixels[start + 3 * step];
        out[3 * (column * height + row) + colour] = Math.floor(sum);
      }
    }
  }
  return { pixels: out, width: height, height: size };
}

// The weights of the pixels, from the `first`, that make one pixel of a row that goes from `width` to `size`.
function triangle(column, width, size) {
  const centre = ((column + 0.5) * width) / size;
  const reach = Math.max(width / size, 1);
  const first = Math.max(0, Math.trunc(centre - reach + 0.5));
  const length = Math.min(width, Math.trunc(centre + reach + 0.5)) - first;
  const heights = Float64Array.from({ length }, (_, step) =>
    Math.max(0, 1 - Math.abs(first + step + 0.5 - centre) / reach),
  );
  const total = heights.reduce((sum, value) => sum + value);
  return { first, weights: heights.map((value) => value / total) };
}
