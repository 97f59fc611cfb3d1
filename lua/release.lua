-- release.lua: lower the count. At 0, pass the lock on or delete it. A waiter runs
-- it to give up its place in line. Safe to repeat, because an owner id is never
-- used again after its last unlock.
--
-- Arguments
--   owner  the lease's owner id. To detach the hold, a newline and "secret ms" follow:
--          for so many ms, whoever has the secret may resume it (see resume.lua)
--   keep   ms for which the lock stays taken: the rest of a minimum hold, or of a detached one
--   last   '' or, if the lease was last confirmed by another server, its
--          greatest fencing token (see lib/restore.lua)
-- Results
--   DONE, NOT_OWNER, or REVOKED. A revoked lease's last unlock still frees the lock.
--
-- Uses: call try match unpack int NOT_OWNER DONE REVOKED now ledger lostAt guarded expire remove
--   leaveLine wakeFirst handOver spareLine restore setCount
-- Defines: lowerCount storeTicket release

-- A nested unlock leaves the lock held, so it is a nested lock with a lower count.
local lowerCount = setCount

local function storeTicket(key, owner, ticket)
  local secret, ms = match(ticket, '(%S+) (%d+)')
  if not secret then
    -- The copy of an earlier holder's ticket must not open this minimum hold after an eviction.
    local copy = guarded and call('HGET', ledger, 'ticket:' .. key)
    if copy and match(copy, '^%d+ %S+ %d+ (.*)') ~= owner then call('HDEL', ledger, 'ticket:' .. key) end
    return
  end
  local expires = int(now + ms * 1000)
  ticket = secret .. ' ' .. expires .. ' ' .. owner
  call('HSET', key, 'ticket', ticket)
  -- Nobody would put the hash back after an eviction, and its guard would keep even the ticket's bearer out.
  if guarded then call('HSET', ledger, 'ticket:' .. key, expires .. ' ' .. ticket) end
end

-- release is the last unlock.
local function release(key, owner, keep, last)
  local ticket
  if keep ~= '0' then owner, ticket = match(owner, '^([^\n]*)(.*)') end
  local holder, count, since, revoked, line = unpack(try('HMGET', key, 'owner', 'count', 'since', 'revoked', 'next:'))
  if holder ~= owner then
    if line then leaveLine(key, owner) end
    -- If a writer gives up its wait for readers, those who waited behind it can enter.
    if line == owner and match(holder, '@%d+$') then wakeFirst(key, '') end
    -- A holder whose lock Redis has forgotten has lost nothing, if it could put it back.
    local mayBeForgotten = guarded or lostAt or last ~= ''
    if not (mayBeForgotten and restore(key, owner, last == '' and '0' or last, last ~= '')) then return NOT_OWNER end
    revoked, line = nil, nil
  elseif count == '0' then
    return DONE
  end

  if keep ~= '0' and not revoked then
    expire(key, '', keep)
    call('HSET', key, 'count', '0')
    storeTicket(key, owner, ticket)
    if line then
      spareLine(key, tonumber(keep))
      wakeFirst(key, '') -- it must learn when to ask again, as nobody will be there to wake it
    end
  elseif line then
    handOver(key, since)
  else
    remove(key)
  end
  return revoked and REVOKED or DONE
end

