#!lua flags=allow-oom
-- Stands before every script. A full Redis must still drain, so none is refused for memory; only
-- the SET of a new batch is. Every script gets these keys, and any others after them. Its first
-- argument is for the check of the owner below, and the scripts' own headers leave it out.
local STATE, CURSORS, PROGRESS, INDEXES, BATCH_STATES, USAGE, SESSIONS, CLAIMS, RUNS, LANES, INBOX,
  WAKE_WORKERS, WAKE_COMMITTER, ROOM, TRASH, ORIGIN, OWNER = unpack(KEYS, 1, 17)
local call = redis.call

-- A run's score is its lane's number times this, plus its position.
local LANE = 2 ^ 44
local DEAD_LANE = 8

local last_key, last_arg = 17, 1

local function key()
  last_key = last_key + 1
  return KEYS[last_key]
end

local function arg()
  last_arg = last_arg + 1
  return ARGV[last_arg]
end

local function number()
  return tonumber(arg())
end

-- Lua would write a large number with an exponent.
local function digits(value)
  return string.format('%d', value)
end

local time = call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)

-- The caller names the owner that it has found to be its own deployment. If there is another,
-- nothing is done, and the caller gets that one to judge.
do
  local origin = call('GET', ORIGIN) or ''
  local stamp = origin .. (call('HGET', OWNER, 'token') or '')
  if stamp ~= ARGV[1] then
    return { 'owner', stamp, origin, call('HGET', OWNER, 'record') }
  end
end

-- Changes when Redis restarts or fails over, after which it may hold an older state.
local function server_id()
  local info = call('INFO', 'server', 'replication')
  local function field(name)
    local _, before = string.find(info, name, 1, true)
    return before and string.sub(info, before + 1, before + 40) or 'unknown'
  end
  return field('run_id:') .. field('master_replid:')
end

-- Whether the committer has compared the state on this very server with Kafka, given the server
-- that it has recorded.
local function is_checked(recorded)
  return not recorded or recorded == server_id()
end

-- Under at-most-once, a Redis that was restarted or replaced may have forgotten what it handed out.
local function run_id()
  return string.match(call('INFO', 'server'), 'run_id:(%x+)') or 'unknown'
end

local function is_trusted(recorded)
  return not recorded or recorded == '' or recorded == run_id()
end

local function post_event(...)
  return call('XADD', INBOX, 'NOMKSTREAM', '*', ...)
end

-- The id and the score of the first run in these lanes, if they have one.
local function first_run(from_lane, to_lane)
  local first = call('ZRANGEBYSCORE', LANES, digits(from_lane * LANE), digits((to_lane + 1) * LANE - 1),
    'WITHSCORES', 'LIMIT', 0, 1)
  return first[1], tonumber(first[2] or 0)
end

-- Wakes one process that is blocked on the list. It wakes the next if it leaves work behind.
local function wake(list)
  if call('LLEN', list) == 0 then
    call('RPUSH', list, 1)
  end
end
