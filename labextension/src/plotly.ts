// plotly.js's basic build, which has all that the charts use in a fifth of the code. Import this lazily.

declare const require: (name: string) => unknown;

// It puts itself in `window.Plotly`, where users' own figures expect the full build.
const theirs: unknown = Reflect.get(window, "Plotly");
export const plotly = require("plotly.js-basic-dist-min");
Reflect.set(window, "Plotly", theirs);
