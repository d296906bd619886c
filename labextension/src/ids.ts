export const COMMANDS = {
  showRuns: "nbfinetune:show-runs",
  open: "nbfinetune:open",
  compare: "nbfinetune:compare",
  stop: "nbfinetune:stop",
  resume: "nbfinetune:resume",
  remove: "nbfinetune:delete",
  newNotebook: "nbfinetune:new-notebook",
  insertCell: "nbfinetune:insert-cell",
  insertPanel: "nbfinetune:insert-panel",
  insertExport: "nbfinetune:insert-export",
  insertExplore: "nbfinetune:insert-explore",
} as const;
