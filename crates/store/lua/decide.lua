-- Store the prioritizer's decisions and drop the events that led to them. Safe to repeat.
--
-- KEYS   traces (list); the committer's signal (list); unsettled calls (hash);
--        each copy's old and new payload; each freed payload
-- ARGV   token, next token, id of the last event handled or "", summary, gate, then counted lists:
--        copies (payload id, index, counted first and last bytes), freed (payload id),
--        marks (payload id, marks), runs (score, id, run), recalls (lowest score, highest),
--        usage (field, change), progress (partition, progress), unsettled calls (id, call or ""),
--        traces (trace);
--        then 1 if the progress asks for a commit
-- Reply  time, 1 (stored) | 0 (reload, nothing written)
local MAX_TRACES = 10000
local traces, wake_commits, unsettled = key(), key(), key()
local token, next_token, last_event, summary, gate = arg(), arg(), arg(), arg(), arg()

local found, old_gate = unpack(call('HMGET', STATE, 'token', 'gate'))
if found == next_token then
  return { micros, 1 }
end
-- The event is missing if Redis failed over to a replica that never had it.
if found ~= token or not intact() or (last_event ~= '' and call('XDEL', INBOX, last_event) == 0) then
  return { micros, 0 }
end
call('HSET', STATE, 'token', next_token, 'summary', summary, 'gate', gate)
if last_event ~= '' then
  -- Trimming only up to the deleted event could leave an empty node in the stream. Redis 8 writes
  -- such a stream out, and then refuses to read it back.
  local millis, count = string.match(last_event, '(%d+)-(%d+)')
  call('XTRIM', INBOX, 'MINID', millis .. '-' .. digits(count + 1))
end

for _ = 1, number() do
  local from, to, id, index, parts = key(), key(), arg(), arg(), {}
  for i = 1, number() do
    parts[i] = call('GETRANGE', from, arg(), arg())
  end
  -- A lost batch stays lost: the worker that claims it will say so.
  if parts[1] ~= '' then
    call('SET', to, table.concat(parts))
  end
  call('HSET', INDEXES, id, index)
end

for _ = 1, number() do
  local id = arg()
  call('DEL', key())
  call('HDEL', INDEXES, id)
  call('HDEL', MARKS, id)
end

for _ = 1, number() do
  call('HSET', MARKS, arg(), arg())
end

local work, letters = gate ~= old_gate, false
for _ = 1, number() do
  local score, id = arg(), arg()
  call('ZADD', LANES, score, id)
  call('HSET', RUNS, id, arg())
  if tonumber(score) < DEAD_LANE * LANE then
    work = true
  else
    letters = true
  end
end
if work then
  wake(WAKE_WORKERS)
end
if letters then
  wake(WAKE_COMMITTER)
end

for _ = 1, number() do
  for _, id in ipairs(call('ZRANGEBYSCORE', LANES, arg(), arg())) do
    tell('recalled', call('HGET', RUNS, id))
    call('HDEL', RUNS, id)
    call('ZREM', LANES, id)
  end
end

local changes = number()
for _ = 1, changes do
  local field = arg()
  if call('HINCRBY', USAGE, field, arg()) == 0 then
    call('HDEL', USAGE, field)
  end
end
if changes > 0 then
  call('XADD', ROOM, 'MAXLEN', 1, '*', '', '')
end

for _ = 1, number() do
  call('HSET', PROGRESS, arg(), arg())
end

for _ = 1, number() do
  local id, stored = arg(), arg()
  if stored == '' then
    call('HDEL', unsettled, id)
  else
    call('HSET', unsettled, id, stored)
  end
end

for _ = 1, number() do
  if call('RPUSH', traces, arg()) > MAX_TRACES then
    call('LPOP', traces)
  end
end

if number() == 1 then
  wake(wake_commits)
end
return { micros, 1 }
