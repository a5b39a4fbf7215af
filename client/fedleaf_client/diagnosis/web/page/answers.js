// When an answer is sure, and how those of one plant combine. Tests compare these rules with those of answers.py.

function likeliest(probabilities) {
  return probabilities.indexOf(Math.max(...probabilities));
}

function mean(values) {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}

// An answer's `probabilities` are in the order of the model's classes, and `best` is the place of the likeliest.
export function answerOf(probabilities, strangeness, sureFrom) {
  const best = likeliest(probabilities);
  const doubt = !(strangeness <= 1) ? "unfamiliar" : probabilities[best] < sureFrom ? "unclear" : null;
  return { probabilities, best, doubt, affected: null };
}

// One answer from those of a plant's photos, in which null stands for an unreadable one. At least one must be read.
export function combine(answers, sureFrom) {
  const read = answers.filter(Boolean);
  const familiar = read.filter((answer) => answer.doubt !== "unfamiliar");
  const counted = familiar.length ? familiar : read;
  const probabilities = read[0].probabilities.map((_, place) => mean(counted.map((a) => a.probabilities[place])));
  const best = likeliest(probabilities);
  const pointsElsewhere = read.some((answer) => answer.doubt === "unfamiliar" && answer.best !== best);
  const doubts = {
    unfamiliar: !familiar.length,
    conflicting: familiar.some((answer) => !answer.doubt && answer.best !== best),
    set_aside: pointsElsewhere || answers.length - familiar.length >= familiar.length,
    unclear: probabilities[best] < sureFrom,
  };
  const areas = familiar.map((answer) => answer.affected).filter((area) => area !== null);
  return {
    probabilities,
    best,
    doubt: Object.keys(doubts).find((doubt) => doubts[doubt]) ?? null,
    affected: areas.length ? mean(areas) : null,
    restsOn: familiar.length,
  };
}
