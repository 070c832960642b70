# Model-written sentences, from which the built-in stories are composed. No concept's sentences name it.
concepts:
  desperate:
    - I had called everyone I knew, and now I began the list again.
    - There was one hour left, and nothing I tried would work.
    - She begged the clerk to check just one more time.
    - He would have signed anything to get another week.
    - My hands shook as I emptied every drawer onto the floor.
    - The last door in the street stayed shut, so she pounded on it.
    - If this failed there was nowhere else to go.
    - He kept saying please, long after they had hung up.
  ashamed:
    - I could not look at her once she knew what I had done.
    - His ears burned, and he wished the floor would open.
    - She took the long way home to avoid the neighbours.
    - Everyone had trusted me, and I had let them all down.
    - He mumbled an apology to his own shoes.
    - I deleted the message twice, since no excuse would do.
    - She hid the letter at the bottom of the bin.
    - They were kind about my mistake, which made it worse.
  confident:
    - I had checked the figures, and I knew that they were right.
    - She walked to the front of the hall without her notes.
    - He heard the objection out, smiled, and did not budge.
    - Let them test it, I said, for it will hold.
    - She named her price and waited, entirely at ease.
    - I had done this a hundred times and would do it well again.
    - He looked the panel in the eye and gave his answer.
    - Nobody in that room knew the work better than she did.
  calm:
    - I sat on the step and let the evening settle around me.
    - She breathed slowly, and her shoulders came down.
    - There was no hurry, and nothing that could not wait.
    - He poured the tea and watched the steam drift.
    - Whatever came tomorrow, I would meet it then.
    - She folded the sheets one by one, humming a little.
    - The house was quiet, and so was his mind.
    - I listened to the clock and felt no need to move.
controls:
  cats:
    - The tabby stretched along the sill and tucked in its paws.
    - I opened a tin, and three cats appeared in the kitchen.
    - Her kitten chased a cork under the sofa and stayed there.
    - A cat washes its face with the side of a damp paw.
    - The old tom had a notch in one ear and a grey muzzle.
    - He brushed the Persian every morning to keep its coat from matting.
    - Our cat sleeps on the laundry, and prefers it still warm.
    - Its whiskers went forward as a moth crossed the room.
    - She fitted a flap in the door, which the cat ignored for a month.
    - The Siamese purred and kneaded the blanket with both feet.
    - I found the ginger one in a box half its size.
    - At dusk the farm cats came out to patrol the barn.
  weather:
    - Cloud built up from the west all through the afternoon.
    - I checked the forecast, which gave showers until noon.
    - Frost lay on the roofs and lasted well into the morning.
    - The wind went round to the north and the air turned dry.
    - She read the gauge and wrote down nine millimetres of rain.
    - Fog filled the valley and lifted at about ten.
    - A warm front brought drizzle, and then a mild grey day.
    - He tapped the barometer, and the needle dropped a little.
    - Hail rattled on the porch for a minute and then melted.
    - It was the fifth day of sun, with a light breeze at evening.
    - Thunder came twelve seconds after the flash.
    - We had snow overnight, which had turned to sleet by breakfast.
  sports:
    - The winger crossed early, and the striker headed it wide.
    - I ran six laps of the track before the coach arrived.
    - She served to the backhand and followed it to the net.
    - The teams changed ends with the score level at two all.
    - He taped his ankle and went back on for the last quarter.
    - Our relay squad practised the handover twenty times.
    - The umpire called a strike, and the batter stepped out.
    - She turned at the wall half a length ahead of the field.
    - The league table had four clubs within three points.
    - I pumped up the ball and set out the cones for a drill.
    - The cyclists took turns at the front for the whole stage.
    - A free throw closed the gap just before the whistle.
  geography:
    - The river rises on the plateau and reaches the sea through a delta.
    - I traced the border on the map from the lake to the pass.
    - Most of the country's people live along the southern coast.
    - The range runs north for six hundred miles and divides two basins.
    - She marked the capital and the three main ports in the atlas.
    - A narrow strait separates the island from the peninsula.
    - The contour lines lie close together on the eastern slope.
    - He explained how glaciers had carved the long inlets.
    - The desert covers a third of the continent's interior.
    - We crossed the equator and two time zones in one day.
    - The plain lies below sea level and is drained by canals.
    - An arc of volcanic islands follows the edge of the plate.
neutral:
  - To reset the device, hold the button for five seconds.
  - The meeting is in room four, and the agenda has three items.
  - A kilometre is one thousand metres.
  - Sort the list, and then remove any entries that occur twice.
  - The form must be signed on the second page.
  - Water boils at a lower temperature at lower pressure.
  - The file is saved in the folder that was last opened.
  - Trains leave every twenty minutes from platform two.
  - Add the flour, stir, and leave the mixture for an hour.
  - The invoice lists the quantity, the unit price and the total.
  - A triangle has three sides, and its angles sum to two right angles.
  - The library lends up to ten books for three weeks.
  - Enter the code from the label into the first field.
  - The shelf is eighty centimetres wide and comes with six screws.
  - Each chapter ends with a summary and a list of terms.
  - The office is open from nine to five on weekdays.
