"""Gives out the slots of recurrent state, and passes the state after a prompt on to the sequences that share it."""


class StateSlots:
    """Has a slot for each sequence that runs or keeps its cache while parked, and a spare one after those.

    The spare holds the state after the newest shared prompt. One is enough, since a group's sequences wait in a row.
    """

    def __init__(self, slots: int) -> None:
        self._free, self._spare = list(reversed(range(slots))), slots
        self._prompt: object = None
        # The copies to make before the step that is being planned, and before the next.
        self._now: list[tuple[int, int]] = []
        self._next: list[tuple[int, int]] = []

    @property
    def free_slots(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        return self._free.pop()

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def begin_step(self) -> list[tuple[int, int]]:
        """Return the copies that precede a new step. The list grows while that step is planned."""
        self._now, self._next = self._next, []
        return self._now

    def has_prompt(self, prompt: object) -> bool:
        return self._prompt is prompt

    def save_prompt(self, prompt: object, slot: int) -> None:
        """Keep the state that this step leaves in a slot."""
        self._prompt = prompt
        self._next.append((slot, self._spare))

    def restore_prompt(self, slot: int) -> bool:
        """Copy the kept state into a slot. Return False if this step computes it, so that only the next can use it."""
        is_ready = not self._next
        (self._now if is_ready else self._next).append((self._spare, slot))
        return is_ready

    def forget_prompt(self) -> None:
        self._prompt, self._next = None, []
