-- Record that the committer has compared Redis with Kafka, or has found that it cannot. Workers
-- claim nothing from a restarted or failed-over server until it has been compared.
--
-- ARGV   when it began to, 1 to halt the work | 0 to let it run | "" to leave that as it is,
--        the server on which every partition was compared or "", the event for a loss of state or "",
--        the time of the newest change of the pauses that Kafka is known to have or ""
-- Reply  time, 1
call('HSET', STATE, 'checked', arg())
local halt, server, loss, pauses_saved = number(), arg(), arg(), arg()
if pauses_saved ~= '' then call('HSET', STATE, 'pauses_saved', pauses_saved) end
if halt == 1 then
  call('HSET', STATE, 'halted', 1)
elseif halt == 0 and call('HDEL', STATE, 'halted') == 1 then
  wake(WAKE_WORKERS)
end

local recorded = call('HGET', STATE, 'checked_on')
if server ~= '' and server ~= recorded then
  call('HSET', STATE, 'checked_on', server)
  -- Even a state that is no older than Kafka's commit may lack the latest claims, so the
  -- prioritizer is told that handler calls may be running which it doesn't know of.
  if recorded and recorded ~= '' and loss ~= '' and is_intact() then
    post_event('unsettled', loss)
    force_reload()
  end
  wake(WAKE_WORKERS)
  wake(WAKE_COMMITTER)
end
return { micros, 1 }
