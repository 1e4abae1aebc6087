-- Make format 2 the queue's format: fence the processes of format 1, and move their state, if there
-- is any, to the keys of format 2. Safe to repeat, and the state moves in one step.
--
-- Those processes do not step back from what they cannot read, so they are kept away by what they do
-- obey. Values keep their bytes, since each has a version of its own, and payloads keep their keys.
--
-- KEYS   format 1's; then pauses, confirmed, notices (hashes)
-- Reply  time, 1 (done) | 0 (an old committer is active, or an old worker is finishing its calls)
local FENCE = 'this queue has been upgraded to format 2'
local pauses, confirmed, notices = key(), key(), key()
if format then return { micros, 1 } end

-- An active committer may be about to commit, or to open a partition.
if has_old_partitions and (call('GET', old['lease:committer']) or FENCE) ~= FENCE then return { micros, 0 } end

-- Leases that never end keep old processes from leading. The prioritizer loses its token, and
-- without lanes the workers find nothing to claim, but can still report what they have.
for _, lease in ipairs({ 'lease:committer', 'lease:prioritizer', 'lease:redrive' }) do
  call('SET', old[lease], FENCE)
end
call('HDEL', old.state, 'token')
call('UNLINK', old.lanes, old.runs)

local function has_live_claims()
  local grace = tonumber(call('HGET', old.state, 'grace') or 0)
  for _, field in ipairs(call('HKEYS', old.claims)) do
    local session = string.match(field, '^c(%x+):')
    local stored = session and call('HGET', old.sessions, session)
    if stored and math.max(select(2, struct.unpack('<dd', stored)), grace) >= now then return true end
  end
end

local function move_hash(from, to, convert)
  local fields = call('HGETALL', from)
  call('UNLINK', from)
  for i = 1, #fields, 2 do
    call('HSET', to, fields[i], convert and convert(fields[i + 1]) or fields[i + 1])
  end
end

-- A session now also says when it was last heard from, which is no later than its lease's end.
local function convert_session(stored)
  return stored ~= '' and stored .. stored:sub(9, 16)
end

if has_old_partitions then
  if has_live_claims() then return { micros, 0 } end
  -- The markers that show each structure to be intact move with it, or are missed in the same way.
  call('UNLINK', INBOX, unpack(HASHES))
  for to, from in pairs({ [STATE] = old.state, [CURSORS] = old.cursors, [PROGRESS] = old.progress,
    [INDEXES] = old.indexes, [BATCH_STATES] = old.marks, [USAGE] = old.usage, [CLAIMS] = old.claims,
    [confirmed] = old.confirmed, [notices] = old.notices }) do
    move_hash(from, to)
  end
  move_hash(old.sessions, SESSIONS, convert_session)
  call('HSET', RESTORED, '', '')
  call('HSET', PAGES, '', '')
  call('HDEL', STATE, 'weights', 'served')
  -- Format 1 did not record its server, so nothing is claimed until the committer has checked it.
  call('HSET', STATE, 'checked_on', '')
  force_reload()
  if call('EXISTS', old.inbox) == 1 then call('XADD', INBOX, 'MAXLEN', 0, '*', '', '') end
  local events = call('XREVRANGE', old.inbox, '+', '-')
  for i = #events, 1, -1 do post_event(unpack(events[i][2])) end
  call('XADD', ROOM, 'MAXLEN', 1, '*', '', '')
elseif has_old_state and call('HEXISTS', old.state, 'paused') == 1 then
  call('HSET', STATE, 'paused', 1)
end
if has_old_state then move_hash(old.pauses, pauses) end
while true do
  local payload = call('SRANDMEMBER', old.trash)
  if not payload then break end
  call('SADD', TRASH, payload)
  call('SREM', old.trash, payload)
end
call('UNLINK', old.state, old.progress, old.indexes, old.marks, old.usage, old.sessions, old.claims, old.inbox,
  old.pauses, old.confirmed, old.notices, old.traces, old.scales, old.seeks)

-- With a text in place of the cursors, an old script fails before it has written anything: it can
-- neither open a partition nor delete a payload whose index it misses. The marker in `state` makes
-- it look that far, instead of starting the queue afresh.
call('SET', old.cursors, FENCE)
call('HSET', old.state, '', '')
call('HSET', OWNER, 'format', FORMAT)
return { micros, 1 }
