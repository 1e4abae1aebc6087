-- Read how the queue stands, at one moment. Writes nothing.
--
-- Reply  time, { summary, paused, next start of a rate limit, when the committer last checked },
--        length of the inbox, the first run of each lane
local heads = {}
for lane = 0, DEAD_LANE - 1 do
  local id = call('ZRANGEBYSCORE', LANES, digits(lane * LANE), digits((lane + 1) * LANE - 1), 'LIMIT', 0, 1)[1]
  heads[#heads + 1] = id and call('HGET', RUNS, id) or nil
end
local state = call('HMGET', STATE, 'summary', 'paused', 'next_start', 'checked')
return { micros, state, call('XLEN', INBOX), heads }
