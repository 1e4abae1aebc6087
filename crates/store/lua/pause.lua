-- Replace the history of pauses, resumes and drains, unless it has changed since the caller read it.
-- The lanes hold the messages that are published for workers to claim.
--
-- KEYS   pauses (hash)
-- ARGV   the history that was read or "", the new one, 1 if the whole queue is paused,
--        "changed" if other parts are paused than before | "report" for a drain | "", a fresh token
-- Reply  time, 1 (stored) | 0 (read it again, nothing written)
local pauses = key()
local expected, history, paused, parts, token = arg(), arg(), number(), arg(), arg()
if (call('HGET', pauses, 'history') or '') ~= expected then return { micros, 0 } end
call('DEL', pauses)
call('HSET', pauses, 'history', history)
if paused == 1 then
  call('HSET', STATE, 'paused', 1)
elseif call('HDEL', STATE, 'paused') == 1 then
  wake(WAKE_WORKERS)
end
if parts == '' or not is_intact() then return { micros, 1 } end

-- A drain waits for this event to be handled, so it needs one even if nothing has changed.
local event = post_event('pauses', history)
if parts == 'changed' then
  -- The lanes may hold messages that are now paused, so they are closed until the prioritizer has
  -- handled the event. The ingestors lose their tokens, which makes them read the pauses again.
  call('HSET', STATE, 'gate', -1, 'pauses_event', event)
  for _, field in ipairs(call('HKEYS', CURSORS)) do
    if field:sub(1, 1) == 't' then call('HSET', CURSORS, field, token) end
  end
  call('XADD', ROOM, 'MAXLEN', 1, '*', '', '')
end
return { micros, 1 }
