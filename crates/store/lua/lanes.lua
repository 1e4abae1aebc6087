-- Cutting claims out of runs. The layout of a run is in the protocol crate.
local TICKET, ALONE, CHAINED = 16, 1, 2
local MAX_CLAIMS = 256

-- What the call has claimed so far, and what may still be claimed.
local claims, suspect = {}, false
local wanted = { chains = 0, messages = 0, bytes = 0, alone = false }

local function first_run(from_lane, to_lane)
  return call('ZRANGEBYSCORE', LANES, digits(from_lane * LANE), digits((to_lane + 1) * LANE - 1), 'LIMIT', 0, 1)[1]
end

local function read(id)
  local bytes = call('HGET', RUNS, id)
  local _, flags, mean, head = struct.unpack('<BBI4I4', bytes)
  return { id = id, bytes = bytes, flags = flags, mean = mean, head = head, count = (#bytes - head) / TICKET }
end

-- Whether ticket n, counted from 0, belongs to the chain before it.
local function follows(run, n)
  return n < run.count and string.byte(run.bytes, run.head + n * TICKET + 1) % 2 == 1
end

-- Claims the tickets from `from` up to `to`, and leaves the others in the lane.
local function cut(run, from, to)
  if to - from == run.count then
    table.insert(claims, run.bytes)
    call('HDEL', RUNS, run.id)
    call('ZREM', LANES, run.id)
  else
    local first, last = run.head + from * TICKET, run.head + to * TICKET
    table.insert(claims, run.bytes:sub(1, run.head) .. run.bytes:sub(first + 1, last))
    call('HSET', RUNS, run.id, run.bytes:sub(1, first) .. run.bytes:sub(last + 1))
  end
  wanted.bytes = wanted.bytes - (to - from) * run.mean
end

local function is_hungry()
  return (wanted.chains > 0 or wanted.messages > 0) and wanted.bytes > 0 and #claims < MAX_CLAIMS and not suspect
end

-- Claims from the front of the lanes until it has both that many chains and that many messages.
-- Returns how many messages it took.
local function take(from_lane, to_lane, chains, messages)
  local taken = 0
  while (chains > 0 or messages > 0) and is_hungry() do
    local id = first_run(from_lane, to_lane)
    if not id then
      break
    end
    local run = read(id)
    if bit.band(run.flags, ALONE) ~= 0 then
      suspect = true
      if #claims > 0 or not wanted.alone then
        break
      end
    end
    local most = math.min(run.count, math.ceil(wanted.bytes / run.mean))
    local count, heads = 0, 0
    if bit.band(run.flags, CHAINED) == 0 then
      count = math.min(most, math.max(chains, messages))
      heads = count
    else
      while count < most and (heads < chains or count < messages) do
        heads = heads + 1
        repeat
          count = count + 1
        until not follows(run, count)
      end
    end
    cut(run, 0, count)
    chains, messages, taken = chains - heads, messages - count, taken + count
    wanted.chains, wanted.messages = wanted.chains - heads, wanted.messages - count
  end
  return taken
end

-- Gives each lane that has work its share: the one that is furthest behind it goes next.
local function take_by_weight(weights)
  local stored = call('HGET', STATE, 'served')
  local served = stored and cmsgpack.unpack(stored) or { floor = 0 }
  local chains, messages = wanted.chains, wanted.messages
  while is_hungry() do
    local pick, total = nil, 0
    for lane, weight in ipairs(weights) do
      if first_run(lane - 1, lane - 1) then
        -- A lane that was idle has saved nothing up.
        served[lane] = math.max(served[lane] or 0, served.floor)
        total = total + weight
        pick = (pick and served[pick] <= served[lane]) and pick or lane
      end
    end
    if not pick then
      break
    end
    local share = weights[pick] / total
    local taken = take(pick - 1, pick - 1, math.min(wanted.chains, math.ceil(chains * share)),
      math.min(wanted.messages, math.ceil(messages * share)))
    served.floor = served[pick]
    served[pick] = served[pick] + taken / weights[pick]
  end
  call('HSET', STATE, 'served', cmsgpack.pack(served))
end

-- Claims the one chain that lies this far, from 0 to 1, along the open lanes.
local function take_probe(last_lane, where)
  local runs = call('ZCOUNT', LANES, 0, digits((last_lane + 1) * LANE - 1))
  if runs > 0 then
    local rank = math.min(math.floor(where * runs), runs - 1)
    -- Rank 0 is the member that shows the lanes to be intact.
    local run = read(call('ZRANGE', LANES, rank + 1, rank + 1)[1])
    local from = math.min(math.floor((where * runs - rank) * run.count), run.count - 1)
    while follows(run, from) do
      from = from - 1
    end
    local to = from + 1
    while follows(run, to) do
      to = to + 1
    end
    cut(run, from, to)
  end
end
