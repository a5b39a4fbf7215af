// A zip archive without compression, which photos do not need. Only one file at a time is read into memory.
const MAX_BYTES = 2 ** 32 - 1;
const MAX_FILES = 2 ** 16 - 1;
const VERSION = 20;
const UTF8_NAMES = 0x800;

const CRC_TABLE = Int32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = crc & 1 ? 0xedb88320 ^ (crc >>> 1) : crc >>> 1;
  return crc;
});

function crc32(bytes) {
  let crc = -1;
  for (let at = 0; at < bytes.length; at++) crc = CRC_TABLE[(crc ^ bytes[at]) & 255] ^ (crc >>> 8);
  return ~crc;
}

function two(number) {
  return [number & 255, (number >>> 8) & 255];
}

function four(number) {
  return [...two(number), ...two(number >>> 16)];
}

function dosTime(date) {
  const time = (date.getHours() << 11) | (date.getMinutes() << 5) | (date.getSeconds() >> 1);
  const day = ((date.getFullYear() - 1980) << 9) | ((date.getMonth() + 1) << 5) | date.getDate();
  return [...two(time), ...two(day)];
}

// `files` is a list of [path, Blob]. Throws a RangeError if they are more than a plain zip can hold.
export async function zipFile(files) {
  const bytesNeeded = files.reduce((sum, [, blob]) => sum + blob.size + 1000, 0);
  if (files.length >= MAX_FILES || bytesNeeded >= MAX_BYTES) throw new RangeError("Too much for one zip");
  const parts = [];
  const directory = [];
  let offset = 0;
  for (const [path, blob] of files) {
    const name = new TextEncoder().encode(path);
    const crc = crc32(new Uint8Array(await blob.arrayBuffer()));
    const about = [...two(VERSION), ...two(UTF8_NAMES), ...two(0), ...dosTime(new Date()), ...four(crc)];
    about.push(...four(blob.size), ...four(blob.size), ...two(name.length), ...two(0));
    const header = Uint8Array.from([...four(0x04034b50), ...about, ...name]);
    const noCommentOrAttributes = Array(10).fill(0);
    directory.push(
      Uint8Array.from([
        ...four(0x02014b50),
        ...two(VERSION),
        ...about,
        ...noCommentOrAttributes,
        ...four(offset),
        ...name,
      ]),
    );
    parts.push(header, blob);
    offset += header.length + blob.size;
  }
  const directoryBytes = directory.reduce((sum, entry) => sum + entry.length, 0);
  const end = [...four(0x06054b50), ...four(0), ...two(files.length), ...two(files.length)];
  end.push(...four(directoryBytes), ...four(offset), ...two(0));
  return new Blob([...parts, ...directory, Uint8Array.from(end)], { type: "application/zip" });
}
