// CSV in which no text is a formula, by the rule of sheets.py. Numbers stay numbers.

function cell(value) {
  if (typeof value === "number") return value;
  const text = /^'*[=+\-@\t\r]/.test(value ?? "") ? `'${value}` : (value ?? "");
  // A spreadsheet that splits at semicolons or tabs would otherwise find a formula after one.
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

// It starts with the mark by which spreadsheets know UTF-8.
export function csvFile(rows) {
  return new Blob(["\ufeff", ...rows.map((row) => `${row.map(cell).join(",")}\r\n`)], { type: "text/csv" });
}
