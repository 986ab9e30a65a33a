local STAGED_SECONDS = 600 -- for which a new session's staged messages outlive a server that dies

-- Commits one Append, or stages or unstages some of its messages. Returns 1 if that applied now or had already applied
-- (a retry), and otherwise 0. `texts` has its events, and then each message's id, body and words.
local function append(keys, change, texts)
  local session, events, messages, order, turns = unpack(keys)
  local count = change.events

  -- `stager` is the writer whose staged messages are at the end of `order`, from the index `staged_from` on.
  local held = redis.call('HMGET', session, 'writer', 'seq', 'title', 'lease', 'stager', 'staged_from')
  local writer, last, stager, staged_from = held[1], tonumber(held[2]) or 0, held[5], tonumber(held[6])

  local function discard_staged()
    if last == 0 then
      redis.call('UNLINK', session, messages, order)
      return
    end
    local ids = redis.call('LRANGE', order, staged_from, -1)
    for _, id in ipairs(ids) do
      redis.call('HDEL', messages, id)
      redis.call('HDEL', session, 'w:' .. id)
    end
    redis.call('LTRIM', order, 0, -1 - #ids)
    redis.call('HDEL', session, 'stager', 'staged_from')
  end

  local function put_messages()
    for index = 1 + count, #texts, 3 do
      if redis.call('HSET', messages, texts[index], texts[index + 1]) == 1 then
        redis.call('RPUSH', order, texts[index])
      end
      redis.call('HSET', session, 'w:' .. texts[index], texts[index + 2])
    end
  end

  if change.action == 'unstage' then
    if stager == change.writer then
      discard_staged()
    end
    return 1
  end
  if count > 0 and writer == change.writer and last == change.after + count then
    return 1
  end
  -- `lease` is the expiry time in milliseconds, always by Redis's clock, or 0 while no turn is running.
  local clock = redis.call('TIME')
  local now, lease = clock[1] * 1000 + math.floor(clock[2] / 1000), tonumber(held[4]) or 0
  local may_write = change.claim and lease <= now
  if writer == change.writer then
    may_write = lease == 0 or lease > now
  end
  if last ~= change.after or not may_write then
    return 0
  end
  if change.action == 'commit' and last == 0 and (count == 0 or not change.meta) then
    return 0
  end

  -- A new session's staged keys expire, and Redis may evict any one of them, so its bodies are counted too.
  if change.staged > 0 then
    local staged = stager == change.writer and redis.call('LLEN', order) - staged_from
    if change.action == 'stage' and staged == change.staged + #texts / 3 then
      return 1
    elseif staged ~= change.staged or (last == 0 and redis.call('HLEN', messages) ~= staged) then
      return 0
    end
  elseif stager or (last == 0 and redis.call('EXISTS', messages, order) > 0) then
    discard_staged()
  end
  if change.action == 'stage' then
    if change.staged == 0 then
      redis.call('HSET', session, 'stager', change.writer, 'staged_from', redis.call('LLEN', order))
    end
    put_messages()
    for _, key in ipairs(last == 0 and {session, messages, order} or {}) do
      redis.call('EXPIRE', key, STAGED_SECONDS)
    end
    return 1
  end
  if change.staged > 0 then
    redis.call('HDEL', session, 'stager', 'staged_from')
    for _, key in ipairs({session, messages, order}) do
      redis.call('PERSIST', key)
    end
  end

  if (held[3] or '') == '' then
    redis.call('HSET', session, 'title', change.title)
  end
  redis.call('HSET', session, 'writer', change.writer, 'seq', last + count, 'lease', change.lease > 0 and now + change.lease or 0)
  if change.meta then
    redis.call('HSET', session, 'meta', change.meta)
  end
  if change.metadata then
    redis.call('HSET', session, 'metadata', change.metadata)
  end
  -- XTRIM only marks entries as deleted, and an erased message's text would stay in Redis's memory and its files.
  if change.keep_from > last then
    redis.call('DEL', events)
  end
  -- The writer delivers events to its local subscribers directly, so publish only if another server is subscribed.
  local followed = count > 0 and redis.call('PUBSUB', 'NUMSUB', change.channel)[2] > change.own
  for index = 1, count do
    redis.call('XADD', events, (last + index) .. '-0', 'e', texts[index])
    if followed then
      redis.call('PUBLISH', change.channel, change.origin .. ' event ' .. texts[index])
    end
  end
  put_messages()
  for key, value in pairs(change.turns) do
    redis.call('HSET', turns, key, value)
  end
  if change.keep_from > 0 then
    redis.call('XTRIM', events, 'MINID', change.keep_from .. '-0')
  end
  return 1
end

-- With keys, ARGV has one change as JSON, and then its texts.
if #KEYS > 0 then
  local change = cjson.decode(table.remove(ARGV, 1))
  return {append(KEYS, change, ARGV)}
end

-- Without, ARGV[1] lists appends that have only an event, such as the deltas of all running replies. The first item of
-- each is the start of its session's keys. It must precede the event, so that an erasure finds it in the slow log.
local shared, applied = cjson.decode(ARGV[2]), {}
for index, delta in ipairs(cjson.decode(ARGV[1])) do
  local stem, writer, after, lease, own, event = unpack(delta)
  local keys = {stem .. 'session', stem .. 'events', stem .. 'messages', stem .. 'order', stem .. 'turns'}
  local change = {
    action = 'commit', writer = writer, after = after, lease = lease, own = own, channel = stem .. shared.feed,
    origin = shared.origin, events = 1, staged = 0, keep_from = 0, title = '', turns = {},
  }
  applied[index] = append(keys, change, {event})
end
return applied
