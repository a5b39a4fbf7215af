// Keeps the app's files on the device. `fedleaf app` puts FILES above this line: each path's checksum and size.
// A version takes over only when all its files are here and whole, so a broken download leaves the old one working.
const SCOPE = self.registration.scope;
const CACHE = `fedleaf ${SCOPE}`;
const TYPES = { html: "text/html", css: "text/css", js: "text/javascript", json: "application/json", png: "image/png" };
const PATIENCE_MS = 240_000;
const page = new BroadcastChannel(`fedleaf download ${SCOPE}`);

// Files are kept under their checksums, so that two versions share all that they have in common.
function keyOf(path) {
  return `${SCOPE}kept/${FILES[path].sha256}`;
}

async function checksum(bytes) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

async function download(path) {
  const response = await fetch(SCOPE + path, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  const bytes = await response.arrayBuffer();
  if ((await checksum(bytes)) !== FILES[path].sha256) throw new DOMException(path, "DataError");
  const type = TYPES[path.split(".").pop()] ?? "application/octet-stream";
  return new Response(bytes, { headers: { "Content-Type": type } });
}

async function install() {
  const total = Object.values(FILES).reduce((sum, file) => sum + file.bytes, 0);
  let done = 0;
  try {
    const cache = await caches.open(CACHE);
    for (const [path, file] of Object.entries(FILES)) {
      if (!(await cache.match(keyOf(path)))) await cache.put(keyOf(path), await download(path));
      done += file.bytes;
      page.postMessage({ share: done / total });
    }
  } catch (error) {
    page.postMessage({ failure: error.name });
    throw error;
  }
}

async function takeOver() {
  const cache = await caches.open(CACHE);
  const needed = new Set(Object.keys(FILES).map(keyOf));
  for (const request of await cache.keys()) {
    if (!needed.has(request.url)) await cache.delete(request);
  }
  await self.clients.claim();
}

async function kept(path) {
  const cache = await caches.open(CACHE);
  const found = await cache.match(keyOf(path));
  if (found) return found;
  const response = await download(path);
  await cache.put(keyOf(path), response.clone());
  return response;
}

self.addEventListener("install", (event) => event.waitUntil(install()));
self.addEventListener("activate", (event) => event.waitUntil(takeOver()));
self.addEventListener("message", () => self.skipWaiting());
self.addEventListener("fetch", (event) => {
  const address = event.request.url.split(/[?#]/)[0];
  const path = address.slice(SCOPE.length) || "index.html";
  if (address.startsWith(SCOPE) && Object.hasOwn(FILES, path)) event.respondWith(kept(path));
});
