"""A real kernel, driven as a notebook drives it."""

from typing import Any

from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self, folder: str) -> None:
        self.manager, self.client = start_new_kernel(cwd=folder, startup_timeout=120)

    def run(self, code: str, interrupt_on: str | None = None) -> list[dict[str, Any]]:
        """The contents of the cell's outputs. Interrupts it once an output holds `interrupt_on`."""
        outputs = []

        def collect(message: dict[str, Any]) -> None:
            nonlocal interrupt_on
            if message["msg_type"] in (
                "stream",
                "display_data",
                "update_display_data",
                "execute_result",
                "error",
            ):
                outputs.append(message["content"])
                if interrupt_on and interrupt_on in str(message["content"]):
                    interrupt_on = None
                    self.manager.interrupt_kernel()

        self.reply = self.client.execute_interactive(code, output_hook=collect, stop_on_error=False)[
            "content"
        ]
        return outputs

    def printed(self, code: str) -> str:
        outputs = self.run(code)
        assert self.reply["status"] == "ok", "\n".join(self.reply["traceback"])
        return "".join(output.get("text", "") for output in outputs).strip()

    def error(self, code: str, interrupt_on: str | None = None) -> str:
        """All that the cell shows of its error."""
        self.run(code, interrupt_on)
        assert self.reply["status"] == "error"
        return "\n".join(self.reply["traceback"])

    def completions(self, code: str) -> list[str]:
        """The last line as each completion would leave it."""
        found = self.client.complete(code, reply=True)["content"]
        return [(code[: found["cursor_start"]] + text).rpartition("\n")[2] for text in found["matches"]]

    def close(self) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
