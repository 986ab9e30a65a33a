-- Looks for words in some of an owner's sessions. KEYS[1] is the owner's index, and ARGV has the start and the end of a
-- session's key, the score and id to go on from, and then the words. Returns JSON: for each session its id, title,
-- score and masks, and whether it is so long that it was left for `scan_rest.lua`.
local key_start, key_end, before_score, before_id = unpack(ARGV, 1, 4)
local words = {unpack(ARGV, 5)}
local SESSIONS, BYTES = 500, SCANNED_BYTES / #words

-- Lua's own comparison follows Redis's locale, and a sorted set's order is that of bytes.
local function precedes(one, other)
  for index = 1, math.min(#one, #other) do
    if one:byte(index) ~= other:byte(index) then
      return one:byte(index) < other:byte(index)
    end
  end
  return #one < #other
end

local function masks_of(session)
  local fields, masks = redis.call('HGETALL', session), {}
  for index = 1, #fields, 2 do
    local mask = mask_of(fields[index + 1], words)
    if mask and fields[index]:sub(1, 2) == 'w:' then
      masks[fields[index]:sub(3)] = mask
    end
  end
  return masks
end

local found, read, offset = {}, 0, 0
while #found < SESSIONS and read < BYTES do
  local page = redis.call('ZREVRANGEBYSCORE', KEYS[1], before_score, '-inf', 'WITHSCORES', 'LIMIT', offset, SESSIONS)
  if #page == 0 then
    break
  end
  offset = offset + SESSIONS
  for index = 1, #page, 2 do
    local id, score = page[index], page[index + 1]
    if #found < SESSIONS and read < BYTES and (tonumber(score) ~= tonumber(before_score) or precedes(id, before_id)) then
      local session = key_start .. id .. key_end
      local title, meta = unpack(redis.call('HMGET', session, 'title', 'meta'))
      local masks, is_long = {}, false
      if meta then
        local size = tonumber(meta:match('"size":(%d+)')) or 0
        is_long = size > BYTES
        if not is_long then
          masks, read = masks_of(session), read + size
        end
      end
      found[#found + 1] = {id, title or '', score, masks, is_long}
    end
  end
end
return #found > 0 and cjson.encode(found) or '[]'
