// The time as records keep it.

// The local time with its offset, as in 2027-03-09T14:05:00+03:00.
export function now() {
  const minutes = -new Date().getTimezoneOffset();
  const local = new Date(Date.now() + minutes * 60_000).toISOString().slice(0, 19);
  const offset = new Date(Math.abs(minutes) * 60_000).toISOString().slice(11, 16);
  return `${local}${minutes < 0 ? "-" : "+"}${offset}`;
}
