"""Callers' balances and running generations, counted once for all gateways."""

import asyncio
import copy

from torchberry.gateway.accounts import MemoryAccounts
from torchberry.gateway.store.batches import Batches
from torchberry.gateway.store.connection import Store, key_for

RUNNING_SECONDS, RENEWAL_SECONDS = 5.0, 1.0
"""A gateway that dies holds its callers' places for the first of these."""
BILL_SECONDS = 3600

# A balance is the time at which it is full again. A bill is what one generation has paid so far,
# on whichever gateways, so that the one that carries it on pays only the difference.
SCRIPT = f"""
local replies = {{}}
for i = 1, #KEYS / 2 do
  local key, bill = KEYS[2 * i - 1], KEYS[2 * i]
  local action, amount, limit, own = unpack(ARGV, 4 * i - 3, 4 * i)
  local left = 0
  if action == 'end' then
    redis.call('ZREM', key, amount)
  elseif action == 'start' or action == 'renew' then
    redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
    if action == 'start' and not redis.call('ZSCORE', key, amount) then
      left = limit - redis.call('ZCARD', key) - 1
    end
    if left >= 0 then
      redis.call('ZADD', key, now + {RUNNING_SECONDS * 1000:.0f}, amount)
      redis.call('PEXPIRE', key, {RUNNING_SECONDS * 1000:.0f})
    end
  else
    local total = own + amount
    local tokens = total - (bill ~= key and redis.call('GET', bill) or own)
    local owed = math.max(0, (redis.call('GET', key) or 0) - now) + tokens * 60000 / limit
    left = limit * (1 - owed / 60000) + 0.001
    if left >= 0 or action == 'adjust' then
      redis.call('SET', key, string.format('%.6f', now + owed), 'PX', math.max(1, math.ceil(owed)))
      if bill ~= key then redis.call('SET', bill, total, 'EX', {BILL_SECONDS}) end
    end
  end
  replies[i] = tostring(left)
end
return replies
"""


class SharedAccounts:
    """It also counts its own gateway's share, which is the limit while the store is down."""

    def __init__(self, store: Store, own: MemoryAccounts) -> None:
        self._commands = Batches(store, SCRIPT, float)
        self._own = own
        self._running: dict[tuple[str, str], asyncio.TimerHandle] = {}
        self._bill: str | None = None
        self._is_carried = False
        self._paid = 0

    def for_generation(self, bill: str, is_carried: bool) -> "SharedAccounts":
        """For a keyed one. If it was admitted on another gateway, nothing is refused to it."""
        accounts = copy.copy(self)
        accounts._bill, accounts._is_carried = bill, is_carried
        return accounts

    async def charge(self, caller: str, tokens: int, per_minute: int) -> float:
        if self._is_carried:
            self.refund(caller, -tokens, per_minute)
            return 0
        left = await self._pay("charge", caller, tokens, per_minute)
        if left is None:
            left = self._own.balance(caller, per_minute) - tokens
        if left >= 0:
            self._note(caller, tokens, per_minute)
        return left

    def refund(self, caller: str, tokens: int, per_minute: int) -> None:
        self._pay("adjust", caller, -tokens, per_minute)
        self._note(caller, -tokens, per_minute)

    async def start(self, caller: str, id: str, most: int) -> bool:
        left = await self._count("renew" if self._is_carried else "start", caller, id, most)
        if left is None:
            started = await self._own.start(caller, id, most) or self._is_carried
        elif started := left >= 0:
            await self._own.start(caller, id, len(self._running) + 1)
        if started:
            self._renew_later(caller, id)
        return started

    def end(self, caller: str, id: str) -> None:
        if timer := self._running.pop((caller, id), None):
            timer.cancel()
            self._own.end(caller, id)
            self._count("end", caller, id)

    def _note(self, caller: str, tokens: int, per_minute: int) -> None:
        self._own.refund(caller, -tokens, per_minute)
        if self._bill:
            self._paid += tokens

    def _renew_later(self, caller: str, id: str) -> None:
        def renew() -> None:
            self._count("renew", caller, id)
            self._renew_later(caller, id)

        self._running[caller, id] = asyncio.get_running_loop().call_later(RENEWAL_SECONDS, renew)

    def _pay(
        self, action: str, caller: str, tokens: int, per_minute: int
    ) -> asyncio.Future[float | None]:
        key = key_for("balance", caller)
        bill = key_for("bill", self._bill) if self._bill else key
        return self._commands.send([key, bill], [action, tokens, per_minute, self._paid])

    def _count(
        self, action: str, caller: str, id: str, most: int = 0
    ) -> asyncio.Future[float | None]:
        key = key_for("running", caller)
        return self._commands.send([key, key], [action, self._bill or id, most, 0])
