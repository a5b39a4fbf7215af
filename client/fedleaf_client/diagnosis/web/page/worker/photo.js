// A photo's file, and its pixels upright and in sRGB.
export const JPEG_REDUCTIONS = [1, 2, 4, 8];

// Where frames know their rotation, the browser's decoder also heeds a JPEG's orientation.
const CAN_DRAFT = "ImageDecoder" in self && "rotation" in VideoFrame.prototype;
const FRAME_MARKERS = [0xffc0, 0xffc1, 0xffc2];

export class Photo {
  #bitmaps = new Map();

  constructor(bytes) {
    this.bytes = bytes;
    // A JPEG's { width, height } as it is stored, before any turn. Null for other files.
    this.jpegSize = jpegSize(new DataView(bytes));
  }

  // Rejects if this browser cannot read the file.
  async whole() {
    if (!this.#bitmaps.has(1)) this.#bitmaps.set(1, await createImageBitmap(new Blob([this.bytes])));
    return this.#bitmaps.get(1);
  }

  // A JPEG decoded at one of the JPEG_REDUCTIONS, which saves most of the time and memory. Null if that cannot be done.
  async draft(reduction) {
    if (reduction === 1) return this.whole();
    if (!CAN_DRAFT) return null;
    if (!this.#bitmaps.has(reduction)) this.#bitmaps.set(reduction, await this.#drafted(reduction).catch(() => null));
    return this.#bitmaps.get(reduction);
  }

  // The least of the pictures that have been decoded.
  get smallest() {
    return [...this.#bitmaps.values()].filter(Boolean).sort((first, second) => first.width - second.width)[0];
  }

  close() {
    for (const bitmap of this.#bitmaps.values()) bitmap?.close();
  }

  async #drafted(reduction) {
    const desiredWidth = Math.ceil(this.jpegSize.width / reduction);
    const desiredHeight = Math.ceil(this.jpegSize.height / reduction);
    const decoder = new ImageDecoder({ data: this.bytes, type: "image/jpeg", desiredWidth, desiredHeight });
    try {
      const { image } = await decoder.decode();
      const isAsAsked = image.displayWidth * image.displayHeight === desiredWidth * desiredHeight;
      const bitmap = isAsAsked ? await createImageBitmap(image) : null;
      image.close();
      return bitmap;
    } finally {
      decoder.close();
    }
  }
}

// After its first two bytes, a JPEG is a row of segments, each with a marker and its length. The frame's has the size.
function jpegSize(file) {
  if (file.byteLength < 2 || file.getUint16(0) !== 0xffd8) return null;
  for (let at = 2; at + 9 <= file.byteLength; at += 2 + file.getUint16(at + 2)) {
    if (FRAME_MARKERS.includes(file.getUint16(at)))
      return { height: file.getUint16(at + 5), width: file.getUint16(at + 7) };
  }
  return null;
}
