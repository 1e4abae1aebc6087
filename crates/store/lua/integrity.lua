-- Shared by the scripts that must notice a loss of state.

-- Each structure has an empty-named member from its creation on. One that lacks it was evicted or
-- deleted, even if a writer has since brought its key back.
local HASHES = { STATE, CURSORS, PROGRESS, INDEXES, BATCH_STATES, USAGE, SESSIONS, CLAIMS, RUNS }

local function is_intact()
  for _, hash in ipairs(HASHES) do
    if call('HEXISTS', hash, '') == 0 then
      return false
    end
  end
  return call('ZSCORE', LANES, '') and call('EXISTS', INBOX) == 1 and is_trusted(call('HGET', STATE, 'run_id'))
end

local function clear_lanes()
  call('UNLINK', LANES, RUNS)
  call('ZADD', LANES, -1, '')
  call('HSET', RUNS, '', '')
end

-- The prioritizer loses its token, so it loads anew, and nothing is claimed until it has.
local function force_reload()
  call('HDEL', STATE, 'token')
  clear_lanes()
end

-- Starts from nothing. The prioritizer deletes the old payloads, whose keys are not given here.
local function wipe()
  for _, payload in ipairs(call('HKEYS', INDEXES)) do
    call('SADD', TRASH, payload)
  end
  local paused, pauses_at = unpack(call('HMGET', STATE, 'paused', 'pauses_at'))
  call('UNLINK', INBOX, unpack(HASHES))
  for _, hash in ipairs(HASHES) do
    call('HSET', hash, '', '')
  end
  -- An empty state cannot be an old one.
  call('HSET', STATE, 'checked_on', server_id(), 'pauses_at', pauses_at or 0)
  if paused then
    call('HSET', STATE, 'paused', paused)
  end
  clear_lanes()
  call('XADD', INBOX, 'MAXLEN', 0, '*', '', '')
end

-- Takes or renews a role's lease.
local function acquire_lease(lease_key, owner, lease)
  local holder = call('GET', lease_key)
  return (not holder or holder == owner) and call('SET', lease_key, owner, 'PX', lease) and true
end

-- When no process has got through for a while, the workers could not renew either, and are given
-- a whole lease to do so. Returns the time until which nobody is revoked.
local function note_alive(lease)
  local seen, grace = unpack(call('HMGET', STATE, 'seen', 'grace'))
  if seen and now - seen > lease / 2 then
    grace = digits(now + lease)
  end
  call('HSET', STATE, 'seen', digits(now), 'grace', grace or 0)
  return tonumber(grace or 0)
end
