"""Your tools. `reset` makes fresh state for each task, and every other public method is a tool."""

from misstep import tool

MEMBERS = ["Ana", "Ben", "Eva", "Ian", "Kim", "Leo", "Mary", "Tom"]


class Library:
    def reset(self, loans: dict[str, str] | None = None) -> None:
        # A task is solved when these public attributes end up as its solution leaves them.
        self.loans = dict(loans or {})
        self.holds: dict[str, str] = {}

    @tool(read_only=True)
    def find_member(self, name: str) -> dict[str, int]:
        """Look up a member."""
        if name not in MEMBERS:
            raise ValueError(f"no member is called {name}")
        return {"id": MEMBERS.index(name) + 1}

    def lend_book(self, member: int, title: str) -> None:
        """Lend a book."""
        if title in self.loans:
            raise ValueError(f"{title} is on loan")
        self.loans[title] = self._name(member)

    def return_book(self, member: int, title: str) -> None:
        """Take a book back."""
        if self.loans.get(title) != self._name(member):
            raise ValueError(f"this member does not have {title}")
        del self.loans[title]

    def reserve_book(self, member: int, title: str) -> None:
        """Put a hold on a book."""
        self.holds[title] = self._name(member)

    def _name(self, member: int) -> str:
        if not 1 <= member <= len(MEMBERS):
            raise ValueError(f"no member has id {member}")
        return MEMBERS[member - 1]
