-- survey.lua: report all that internal/server needs to know of this server, after
-- storing the record that it made of an earlier report.
--
-- Arguments
--   KEYS[1]  the ledger that keeps the server's record
--   ARGV     none, or: history, was, stamp, record, opens. The record is stored
--            only on the server with that replication id, and in place of the
--            one with the stamp `was`. opens is when its closure ends, or 0.
-- Results
--   {info, now, sentinels, stamp, record, run, mark, longest}
--     info       INFO, the statistics of a few commands and a Cluster node's
--                id; or the error of INFO
--     sentinels  how many listen to the Sentinels' channel; -1 if denied
--     the rest   fields of the ledger; longest is a TTL in ms

local ledger = KEYS[1]
local history, was, stamp, record, opens = unpack(ARGV)

local info, sentinels = pcallRedis('INFO'), -1
if type(info) == 'table' then
  info = info.err
elseif find(info, 'role:slave', 1, true) then
  return {err = READONLY}
elseif find(info, 'run_id:', 1, true) then
  local commands = pcallRedis('INFO', 'commandstats')
  for _, command in ipairs(type(commands) == 'string' and {'psync', 'sync', 'replicaof', 'slaveof'} or {}) do
    info = info .. (match(commands, '\r\ncmdstat_' .. command .. ':calls=%d+') or '')
  end
  if find(info, 'cluster_enabled:1', 1, true) then
    local id = pcallRedis('CLUSTER', 'MYID')
    if type(id) == 'string' then info = info .. '\r\nnode_id:' .. id end
  else
    sentinels = pcallRedis('PUBSUB', 'NUMSUB', '__sentinel__:hello')[2] or -1
  end
end

if record and find(info, 'master_replid:' .. history, 1, true) and (call('HGET', ledger, 'stamp') or '0') == was then
  -- A script that has deleted something may go on when memory is full.
  pcallRedis('HDEL', ledger, 'stamp')
  pcallRedis('HSET', ledger, 'stamp', stamp, 'server', record)
  if tonumber(opens) > (tonumber(call('HGET', ledger, 'closed')) or 0) then pcallRedis('HSET', ledger, 'closed', opens) end
end

local f, time = call('HMGET', ledger, 'stamp', 'server', 'run', 'mark', 'ttl', 'ttl_before'), call('TIME')
return {info, time[1] * 1000000 + time[2], sentinels, f[1] or '0', f[2] or '', f[3] or '', tonumber(f[4]) or 0,
  math.max(tonumber(f[5]) or 0, tonumber(f[6]) or 0)}
