import { LabIcon } from "@jupyterlab/ui-components";

function icon(name: string, paths: string[]): LabIcon {
  const lines = paths.map((path) => `<path class="jp-icon3" stroke="#616161" d="${path}"/>`).join("");
  const style = 'fill="none" stroke-width="2" stroke-linecap="round" stroke-linejoin="round"';
  const svgstr = `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24" ${style}>${lines}</svg>`;
  return new LabIcon({ name: `nbfinetune:${name}`, svgstr });
}

const AXES = "M3 3v18h18";
export const curveIcon = icon("curve", [AXES, "M7 4c1 9 4 12 14 12.5"]);
export const compareIcon = icon("compare", [AXES, "M7 9c2 6 5 8 14 8", "M9 4c2 5 5 7 12 7"]);
// Among the notebooks the launcher takes a picture, which no theme colours.
export const CARD_PICTURE = `data:image/svg+xml,${encodeURIComponent(curveIcon.svgstr.replaceAll("#616161", "#3b82f6"))}`;
