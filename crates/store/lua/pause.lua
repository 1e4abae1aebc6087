-- Pause or resume the queue or parts of it, or set a drain's boundary. Safe to repeat.
-- The lanes hold the messages that are published for workers to claim.
--
-- KEYS   pauses (hash)
-- ARGV   "1" to pause the whole queue | "0" to resume it | "", a fresh token,
--        count, then for each field of the pauses: its name, its value or "" to delete it
-- Reply  time, 1
local pauses = key()
local whole, token, count = arg(), arg(), number()

call('HSET', STATE, 'pauses_at', digits(now))
if whole == '1' then
  call('HSET', STATE, 'paused', 1)
elseif whole == '0' and call('HDEL', STATE, 'paused') == 1 then
  wake(WAKE_WORKERS)
end

local changed = false
for _ = 1, count do
  local field, value = arg(), arg()
  if value == '' then
    changed = call('HDEL', pauses, field) == 1 or changed
  elseif call('HGET', pauses, field) ~= value then
    call('HSET', pauses, field, value)
    changed = true
  end
end
if count == 0 or not is_intact() then
  return { micros, 1 }
end

-- The event is posted even if nothing has changed, since a drain waits for it to be handled.
local event = post_event('pauses', '', unpack(call('HGETALL', pauses)))
if changed then
  -- The lanes may hold messages that are now paused, so they are closed until the prioritizer has
  -- handled the event. The ingestors lose their tokens, which makes them read the pauses again.
  call('HSET', STATE, 'gate', -1, 'pauses_event', event)
  for _, field in ipairs(call('HKEYS', CURSORS)) do
    if field:sub(1, 1) == 't' then
      call('HSET', CURSORS, field, token)
    end
  end
  call('XADD', ROOM, 'MAXLEN', 1, '*', '', '')
end
return { micros, 1 }
