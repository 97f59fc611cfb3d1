-- seat.lua: how a shared lock is stored. That is one which readers, or the permits of a
-- semaphore, hold together. Each of their leases has a seat in it, with its own expiry.
--
-- To everything else it looks like a plain lock that somebody holds:
--   owner         "reader@N" or "semaphore@N". No lease has such an id
--   count         the sum of the seats' weights. A reader's is 1
--   fence, since  the greatest fencing token of any seat so far
--   seats         "owner capacity soonest ring ring ...". No seat expires before soonest
--   seat:ID       "expires weight fence state tag owner". ID is the lease's owner id. tag is '-',
--                 or names the field with the seat's borrowers (see seat_members.lua)
--   note:ID       that lease's note
-- Seats are linked in rings, in order of expiry, through the fields next: and prev: as
-- in queue.lua. The ends of a ring are "ring:NAME". Leases of one length share a ring, so one
-- that is renewed just moves to its end, and no operation looks at more than a few seats.
--
-- Uses: call match
-- Defines: HELD KEPT WITHDRAWN sharedKind parseShared parseSeat seatsIn

-- A seat's states: in use, kept by a minimum hold after its release, and revoked.
local HELD, KEPT, WITHDRAWN = 'h', 'k', 'r'

-- sharedKind returns 'reader' or 'semaphore' for the owner of a shared lock.
local function sharedKind(owner) return match(owner or '', '^(%a+)@%d+$') end

-- parseShared returns the field `seats` as a table, or nothing if it is not about owner.
local function parseShared(key, text, owner)
  local named, capacity, soonest, rings = match(text or '', '^(%S+) (%d+) (%d+)(.*)')
  if not named or named ~= owner then return end
  local lock = {key = key, owner = owner, kind = sharedKind(owner), capacity = capacity, soonest = tonumber(soonest), rings = {}}
  for ring in string.gmatch(rings, '%S+') do lock.rings[#lock.rings + 1] = ring end
  return lock
end

local function parseSeat(id, text)
  local expires, weight, fence, state, tag, owner = match(text or '', '^(%d+) (%d+) (%d+) (%a) (%S+) (%S+)')
  return expires and {id = id, expires = tonumber(expires), weight = tonumber(weight), fence = tonumber(fence), state = state, tag = tag, owner = owner}
end

-- seatsIn iterates over a ring, soonest first. The loop may remove the seat that it is at.
local function seatsIn(key, ring)
  local ends = 'ring:' .. ring
  local field = call('HGET', key, 'next:' .. ends) or ends
  return function()
    if field == ends then return nil end
    local fields = call('HMGET', key, field, 'next:' .. field)
    local seat = parseSeat(string.sub(field, 6), fields[1])
    field = fields[2]
    return seat
  end
end

