"""A part's results. The file is written again with each, so a part that is cut off leaves what it had."""

import json
import time
import traceback
from contextlib import contextmanager


class Findings:
    def __init__(self, path, machine):
        self._path, self._start_s = path, time.monotonic()
        self._document = {"machine": machine, "passes": None, "seconds": 0, "findings": []}
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def at_most(self, name, value, limit):
        self._add(name, value <= limit, f"{value:.3g}, at most {limit:g}", value=value, at_most=limit)

    def at_least(self, name, value, limit):
        self._add(name, value >= limit, f"{value:.3g}, at least {limit:g}", value=value, at_least=limit)

    def note(self, name, value):
        """Record a figure that has no target."""
        self._add(name, None, f"{value:.4g}", value=value)

    def skip(self, reason):
        """Record why the part checks nothing here."""
        self._add("skipped", None, reason, reason=reason)

    @contextmanager
    def guard(self, name):
        """Record an error as a failure and go on, since time on a GPU is scarce."""
        try:
            yield
        except Exception:
            self._add(name, False, traceback.format_exc(), error=traceback.format_exc())

    def finish(self):
        """Return whether the part has passed."""
        self._document["passes"] = all(finding["passes"] is not False for finding in self._document["findings"])
        self._write()
        print(f"{self._path.stem} took {self._document['seconds']} s.", flush=True)
        return self._document["passes"]

    def _add(self, name, passes, text, **details):
        passes = None if passes is None else bool(passes)
        print(f"{ {True: 'pass', False: 'FAIL', None: 'note'}[passes] }: {name}: {text}", flush=True)
        self._document["findings"].append({"name": name, "passes": passes, **details})
        self._write()

    def _write(self):
        self._document["seconds"] = round(time.monotonic() - self._start_s)
        self._path.write_text(json.dumps(self._document, indent=1) + "\n", encoding="utf-8")
