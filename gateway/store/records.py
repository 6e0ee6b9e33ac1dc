"""The store's record of each keyed generation: a lease, and the parts that its holder writes."""

import asyncio
import enum
from collections import deque
from typing import NamedTuple

from torchberry.gateway.store.connection import Store, StoreDown

LEASE_SECONDS = 2.0
BATCH_BYTES, BATCH_COMMANDS = 4 << 20, 1024

# A record is one hash, so that the store never evicts half of it. Its parts are the fields 1, 2...
SCRIPT = """
local lease, retention, replies = tonumber(ARGV[1]), ARGV[2], {}
for i, key in ipairs(KEYS) do
  local action, me, fingerprint, author, known, part = unpack(ARGV, 6 * i - 3, 6 * i + 2)
  local bound, holder, lapses, ended, count, cancelled, reads = unpack(redis.call(
    'HMGET', key, 'fingerprint', 'holder', 'lapses', 'ended', 'count', 'cancelled', 'reads'))
  known, count, reads = tonumber(known), tonumber(count) or 0, tonumber(reads) or 0
  local vacant = not bound or (not ended and tonumber(lapses) <= now)
  local held, parts = holder == me, {}

  local function clear()
    redis.call('DEL', key)
    if cancelled then
      redis.call('HSET', key, 'cancelled', 1)
      redis.call('PEXPIRE', key, retention)
    end
  end
  local function take()
    clear()
    redis.call('HSET', key, 'fingerprint', fingerprint, 'holder', me)
    bound, holder, count, held, vacant = fingerprint, me, 0, true, false
  end
  local function renew(deadline)
    redis.call('HSET', key, 'lapses', deadline, 'count', count)
    redis.call('PEXPIRE', key, retention)
  end

  if action == 'cancel' then
    redis.call('HSET', key, 'cancelled', 1)
    if not bound then redis.call('PEXPIRE', key, retention) end
  elseif action == 'drop' then
    if held then clear() end
  elseif action == 'claim' and not bound then
    take()
    renew(now + lease)
  elseif action == 'claim' or action == 'read' or action == 'look' then
    if bound then reads = redis.call('HINCRBY', key, 'reads', 1) end
    if author ~= holder or known > count then known = 0 end
    for number = known + 1, action == 'look' and 0 or count do
      parts[#parts + 1] = redis.call('HGET', key, number)
    end
  else
    if not held and known == 0 and vacant and (not bound or bound == fingerprint) then take() end
    if held and known > count then -- a replica that was behind has taken over
      held, vacant = false, true
    elseif held then
      if part ~= '' then
        count = count + 1
        redis.call('HSET', key, count, part)
      end
      if action == 'end' then redis.call('HSET', key, 'ended', 1) end
      renew(action == 'release' and 0 or now + lease)
      vacant = false
    end
  end
  replies[i] = {held, vacant, cancelled and 1, reads, count, bound, holder, parts}
end
return replies
"""


class Action(enum.StrEnum):
    LOOK = "look"
    READ = "read"
    """Also gives the parts after those known."""
    CLAIM = "claim"
    """Takes a key that has no generation, and reads one that has."""
    WRITE = "write"
    """Adds a part and renews the lease. With no parts known, it takes a vacant record anew."""
    END = "end"
    """Writes the last part."""
    RELEASE = "release"
    """Writes, and leaves the record vacant."""
    DROP = "drop"
    CANCEL = "cancel"


class Command(NamedTuple):
    key: str
    action: Action
    name: str = ""
    """Of the one who asks, as a holder of the lease."""
    fingerprint: bytes = b""
    author: bytes = b""
    """The holder whose parts are known."""
    known: int = 0
    part: bytes = b""


class Record(NamedTuple):
    held: bool
    """By the one who asked."""
    vacant: bool
    """It does not exist, or its lease has lapsed before its end."""
    cancelled: bool
    reads: int
    part_count: int
    fingerprint: bytes | None
    holder: bytes | None
    parts: list[bytes]


class Records:
    """Commands run in the order given, and those that wait together share one call."""

    def __init__(self, store: Store, retention_seconds: float) -> None:
        self._store = store
        self._times = round(LEASE_SECONDS * 1000), round(retention_seconds * 1000)
        self._waiting: deque[tuple[Command, asyncio.Future[Record | None]]] = deque()
        self._sending: asyncio.Task[None] | None = None

    @property
    def is_up(self) -> bool:
        return self._store.is_up

    def send(self, command: Command) -> asyncio.Future[Record | None]:
        """It goes whether or not it is awaited. None says that the store is down."""
        reply: asyncio.Future[Record | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((command, reply))
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send_all())
        return reply

    async def all_sent(self) -> None:
        if self._sending:
            await asyncio.wait([self._sending])

    async def _send_all(self) -> None:
        while self._waiting:
            batch, room = [], BATCH_BYTES
            while self._waiting and room > 0 and len(batch) < BATCH_COMMANDS:
                batch.append(self._waiting.popleft())
                room -= len(batch[-1][0].part)
            records = await self._run([command for command, _ in batch])
            for (_, reply), record in zip(batch, records, strict=True):
                if not reply.done():
                    reply.set_result(record)

    async def _run(self, commands: list[Command]) -> list[Record | None]:
        keys = [command.key for command in commands]
        arguments = [value for command in commands for value in command[1:]]
        try:
            replies = await self._store.run(SCRIPT, keys, [*self._times, *arguments])
        except StoreDown:
            return [None] * len(commands)
        return [Record(*reply) for reply in replies]
