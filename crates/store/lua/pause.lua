-- Change what is paused. Safe to repeat.
--
-- KEYS   pauses (hash)
-- ARGV   "1" to pause the whole queue | "0" to resume it | "", a fresh token, an event or "",
--        count, then for each field of the pauses: its name, its value or "" to delete it
-- Reply  time, 1
local pauses = key()
local whole, token, event = arg(), arg(), arg()

call('HSET', STATE, 'pauses_at', digits(now))
if whole == '1' then
  call('HSET', STATE, 'paused', 1)
elseif whole == '0' and call('HDEL', STATE, 'paused') == 1 then
  wake(WAKE_WORKERS)
end

local changed = event ~= ''
for _ = 1, number() do
  local field, value = arg(), arg()
  if value == '' then
    changed = call('HDEL', pauses, field) == 1 or changed
  elseif call('HGET', pauses, field) ~= value then
    call('HSET', pauses, field, value)
    changed = true
  end
end

-- The prioritizer and the ingestors read the pauses when they load. They all lose their tokens,
-- so from this step on nothing is published or staged under the old ones.
if changed and intact() then
  force_reload()
  for _, field in ipairs(call('HKEYS', CURSORS)) do
    if field:sub(1, 1) == 't' then
      call('HSET', CURSORS, field, token)
    end
  end
  call('XADD', ROOM, 'MAXLEN', 1, '*', '', '')
  if event ~= '' then
    tell('command', event)
  end
end
return { micros, 1 }
