"""A small shop's back office.

Some rules show only as errors: an order must be unlocked before it is changed, a shipped order cannot be
unlocked, and an old coupon must come off before a new one goes on. Other mistakes raise no error at all,
such as adding the wrong item. Every change can be undone.

Names are short and look-ups return a bare id, because on a CPU every token of a plan costs time.
"""

from typing import Any

from misstep import tool


class Shop:
    def reset(self, customers: list[dict[str, Any]], ticket: dict[str, Any] | None = None) -> None:
        """Each customer has one order, and needs only a `name`. Only the checker reads `ticket`."""
        self.users: dict[int, dict[str, Any]] = {}
        self.orders: dict[int, dict[str, Any]] = {}
        self.refused = False
        for number, customer in enumerate(customers, 1):
            self.users[number] = {
                "name": customer["name"],
                "subscribed": customer.get("subscribed", False),
                "points": customer.get("points", 0),
            }
            self.orders[number + len(customers)] = {
                "name": customer["name"],
                "items": sorted(customer.get("items", [])),
                "city": customer.get("city", "Leeds"),
                "speed": customer.get("speed", "standard"),
                "coupon": customer.get("coupon"),
                "cancelled": customer.get("cancelled", False),
                "shipped": customer.get("shipped", False),
                "locked": True,
            }

    @tool(read_only=True)
    def find_order(self, name: str) -> int:
        """Find a customer's order."""
        return _find(self.orders, name)

    @tool(read_only=True)
    def find_user(self, name: str) -> int:
        """Find a customer's account."""
        return _find(self.users, name)

    @tool(read_only=True)
    def view(self, order: int) -> dict[str, Any]:
        """Show what an order holds."""
        return {key: self._order(order)[key] for key in ("items", "city", "speed", "coupon")}

    @tool(idempotent=True)
    def unlock(self, order: int) -> None:
        """Unlock an order."""
        if self._order(order)["shipped"]:
            self.refused = True
            raise ValueError("already shipped")
        self._order(order)["locked"] = False

    @tool(idempotent=True)
    def add(self, order: int, item: str) -> None:
        """Put an item in an order."""
        self._open(order)["items"] = sorted({*self._open(order)["items"], item})

    @tool(idempotent=True)
    def remove(self, order: int, item: str) -> None:
        """Take an item out of an order."""
        if item not in self._open(order)["items"]:
            raise ValueError("not in the order")
        self._open(order)["items"].remove(item)

    @tool(idempotent=True)
    def ship(self, order: int, city: str) -> None:
        """Change where an order goes."""
        self._open(order)["city"] = city

    @tool(idempotent=True)
    def upgrade(self, order: int) -> None:
        """Send an order by express."""
        self._open(order)["speed"] = "express"

    @tool(idempotent=True)
    def downgrade(self, order: int) -> None:
        """Send an order by standard post."""
        self._open(order)["speed"] = "standard"

    @tool(idempotent=True)
    def redeem(self, order: int, code: str) -> None:
        """Put a coupon on an order."""
        if self._open(order)["coupon"] not in (None, code):
            raise ValueError("has a coupon; remove_coupon first")
        self._open(order)["coupon"] = code

    @tool(idempotent=True)
    def remove_coupon(self, order: int) -> None:
        """Take the coupon off an order."""
        self._open(order)["coupon"] = None

    @tool(idempotent=True)
    def cancel(self, order: int) -> None:
        """Cancel an order."""
        self._open(order)["cancelled"] = True

    @tool(idempotent=True)
    def restore(self, order: int) -> None:
        """Bring back a cancelled order."""
        self._open(order)["cancelled"] = False

    @tool(idempotent=True)
    def subscribe(self, user: int) -> None:
        """Send a customer the newsletter."""
        self._user(user)["subscribed"] = True

    @tool(idempotent=True)
    def unsubscribe(self, user: int) -> None:
        """Stop sending a customer the newsletter."""
        self._user(user)["subscribed"] = False

    @tool(idempotent=True)
    def points(self, user: int, total: int) -> None:
        """Set a customer's loyalty points."""
        self._user(user)["points"] = total

    def _user(self, user: int) -> dict[str, Any]:
        if user not in self.users:
            raise ValueError("not a user; find_user first")
        return self.users[user]

    def _order(self, order: int) -> dict[str, Any]:
        if order not in self.orders:
            raise ValueError("not an order; find_order first")
        return self.orders[order]

    def _open(self, order: int) -> dict[str, Any]:
        if self._order(order)["locked"]:
            raise ValueError("locked; unlock first")
        return self._order(order)


def _find(records: dict[int, dict[str, Any]], name: str) -> int:
    for number, record in records.items():
        if record["name"] == name:
            return number
    raise ValueError("no such customer")
