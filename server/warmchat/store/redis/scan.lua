-- Looks for words in some of an owner's sessions. KEYS[1] is the owner's index, and ARGV has the start and the end of a
-- session's key, the score and id to go on from, the words' Bloom filter in hex, and then the words. It stops soon, as
-- Redis serves nobody else meanwhile. Returns JSON: for each session its id, title, score, and best message or false.
local key_start, key_end, before_score, before_id, bloom = unpack(ARGV, 1, 5)
local words = {unpack(ARGV, 6)}
local SESSIONS, BYTES = 500, 2e6

local wanted = {} -- from the place of a hex digit to its bits
for place, digit in bloom:gmatch('()([^0])') do
  wanted[place] = tonumber(digit, 16)
end

local function may_match(held)
  for place, bits in pairs(wanted) do
    if bit.band(tonumber(held:sub(place, place), 16) or 0, bits) ~= bits then
      return false
    end
  end
  return true
end

-- Lua's own comparison follows Redis's locale, and a sorted set's order is that of bytes.
local function precedes(one, other)
  for index = 1, math.min(#one, #other) do
    if one:byte(index) ~= other:byte(index) then
      return one:byte(index) < other:byte(index)
    end
  end
  return #one < #other
end

local function best_message(fields)
  local counts, bytes = {}, 0
  for _, word in ipairs(words) do
    local is_found = false
    for index = 2, #fields, 2 do
      local text = fields[index]
      bytes = bytes + #text
      if string.find(text, word, 1, true) and string.sub(fields[index - 1], 1, 2) == 'w:' then
        counts[fields[index - 1]], is_found = (counts[fields[index - 1]] or 0) + 1, true
      end
    end
    if not is_found then
      return false, bytes
    end
  end
  local best
  for field, count in pairs(counts) do
    if not best or count > counts[best] or (count == counts[best] and precedes(field, best)) then
      best = field
    end
  end
  return string.sub(best, 3), bytes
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
      local title, held = unpack(redis.call('HMGET', session, 'title', 'bloom'))
      local message, bytes = false, 0
      if may_match(held or '') then
        message, bytes = best_message(redis.call('HGETALL', session))
      end
      found[#found + 1], read = {id, title or '', score, message}, read + bytes
    end
  end
end
return #found > 0 and cjson.encode(found) or '[]'
