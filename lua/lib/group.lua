-- group.lua: the text of a lock's `members` field, which lists the leases that share one hold.
--
-- To older releases the lock looks like any other, under the owner id of the lease that
-- took it. They keep the field when they hand the lock over, so it names that owner too.
--   first line   "left keepUntil fence since owner". left is 1 once the owner has unlocked, and
--                keepUntil the end of its minimum or detached hold
--   each other   "expires renewed run limit level seq loans owner", one member. renewed and run say when
--                and in which run of the server it was last heard of. limit is the end of its
--                WithMaxHold, or 0. For level and loans, see borrow.lua; seq numbers their changes
--
-- Uses: format match
-- Defines: parseGroup formatGroup endOfGroup memberOf

-- parseGroup returns the members that are live at the time `at`, with the first line's
-- values as fields; or nothing if the text is not about owner.
local function parseGroup(text, owner, at)
  local left, keepUntil, fence, since, named, lines = match(text, '^(%d) (%d+) (%d+) (%d+) ([^\n]*)(.*)')
  if not named or named ~= owner then return end
  local group = {left = left == '1', keepUntil = tonumber(keepUntil), fence = fence, since = since, owner = owner}
  for expires, renewed, run, limit, level, seq, loans, member in string.gmatch(lines, '\n(%d+) (%d+) (%S+) (%d+) (%d+) (%d+) (%S+) ([^\n]*)') do
    if tonumber(expires) > at then
      group[#group + 1] = {
        expires = tonumber(expires), renewed = tonumber(renewed), run = run,
        limit = tonumber(limit), level = tonumber(level), seq = tonumber(seq), loans = loans, owner = member,
      }
    end
  end
  return group
end

local function formatGroup(group)
  local text = format('%d %d %s %s %s', group.left and 1 or 0, group.keepUntil, group.fence, group.since, group.owner)
  for _, m in ipairs(group) do
    text = text .. format('\n%d %d %s %d %d %d %s %s', m.expires, m.renewed, m.run, m.limit, m.level, m.seq, m.loans, m.owner)
  end
  return text
end

-- endOfGroup returns until when the group keeps others out.
local function endOfGroup(group)
  local ends = group.keepUntil
  for _, member in ipairs(group) do ends = math.max(ends, member.expires) end
  return ends
end

-- memberOf returns the member with this owner id, and its index.
local function memberOf(group, owner)
  for i, member in ipairs(group or {}) do
    if member.owner == owner then return member, i end
  end
end

