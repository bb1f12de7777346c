"""Headless Chromium, driven over its DevTools pipe, so that it needs no driver and opens no port."""

import itertools
import json
import os
import select
import subprocess

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
    "--window-size=1360,1000",
    *["--no-sandbox"]
    * (hasattr(os, "geteuid") and os.geteuid() == 0),  # It will not start as root otherwise.
]
PATIENCE = 120


class Chromium:
    def __init__(self, program, profile):
        # It reads commands from descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", program, *FLAGS, f"--user-data-dir={profile}"]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.numbers, self.unread, self.events, self.session = itertools.count(1), b"", [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call(
            "Network.emulateNetworkConditions",
            offline=True,
            latency=0,
            downloadThroughput=0,
            uploadThroughput=0,
        )

    def close(self):
        self.process.stdin.close()
        self.process.wait(PATIENCE)
        self.process.stdout.close()

    def call(self, method, **params):
        number = next(self.numbers)
        message = {"id": number, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        answer = self._until(lambda message: message.get("id") == number)
        assert "error" not in answer, answer
        return answer["result"]

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        if not self._seen("Page.loadEventFired"):
            self._until(lambda message: message.get("method") == "Page.loadEventFired")

    def run(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, value="textContent"):
        return self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map((each) => each.{value})")

    def point(self, selector, click=False):
        """Moves the real mouse there, and waits for the page to react."""
        found = f"document.querySelector({json.dumps(selector)})"
        self.run(f"{found}.scrollIntoView({{block: 'center', inline: 'center'}})")
        box = self.run(f"{found}.getBoundingClientRect().toJSON()")
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **place)
        for step in ("mousePressed", "mouseReleased") * click:
            self.call("Input.dispatchMouseEvent", type=step, button="left", clickCount=1, **place)
        self.run("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def enter(self, selector, value):
        self.run(f"""{{
            const field = document.querySelector({json.dumps(selector)});
            field.value = {json.dumps(value)};
            for (const name of ["input", "change"]) field.dispatchEvent(new Event(name, {{bubbles: true}}));
        }}""")

    def troubles(self):
        """Since the page opened: errors, breaches of its policy, dialogs, and requests for anything but itself."""
        self.run("0")
        requests = [each["request"]["url"] for each in self._seen("Network.requestWillBeSent")]
        kinds = ("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")
        return [url for url in requests[1:] if not url.startswith("data:")] + self._seen(*kinds)

    def _seen(self, *methods):
        return [each["params"] for each in self.events if each.get("method") in methods]

    def _until(self, wanted):
        while True:
            while b"\0" not in self.unread:
                assert select.select([self.process.stdout], [], [], PATIENCE)[0], "Chromium does not answer."
                chunk = os.read(self.process.stdout.fileno(), 1 << 20)
                assert chunk, "Chromium has stopped."
                self.unread += chunk
            text, self.unread = self.unread.split(b"\0", 1)
            self.events.append(json.loads(text))
            if wanted(self.events[-1]):
                return self.events[-1]
