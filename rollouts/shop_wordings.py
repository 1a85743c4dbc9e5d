"""How customers word their requests. In each list the last two are for test tasks, the two before those
for dev tasks, and the rest for training."""

WORDINGS = {
    "add": [
        "add a {}", "put a {} in my order", "include a {}", "I also want a {}", "throw in a {}",
        "I forgot to order a {}", "send me a {} too", "I need a {} as well",
        "put in one more thing, a {}", "I also need a {}",
        "I want a {} added", "include one {} as well",
    ],
    "remove": [
        "remove the {}", "take the {} out", "drop the {}", "I no longer want the {}", "delete the {}",
        "leave out the {}", "I don't need the {}", "get rid of the {}",
        "take out the {} I ordered", "I don't want the {} now",
        "I want the {} removed", "I no longer need that {}",
    ],
    "ship": [
        "ship it to {}", "deliver to {}", "change the city to {}", "I moved to {}", "send my order to {}",
        "my new address is in {}", "it should go to {}", "redirect the parcel to {}",
        "deliver the parcel in {}", "I have moved house to {}",
        "my order should be sent to {}", "the new city is {}",
    ],
    "upgrade": [
        "use express shipping", "make it express", "I need it fast", "speed up the delivery",
        "upgrade my shipping", "rush my order", "I am in a hurry", "ship it faster",
        "upgrade it to express", "I need the delivery faster",
        "I want express delivery", "hurry my order along",
    ],
    "downgrade": [
        "use standard shipping", "make it standard", "there is no rush", "slow delivery is fine",
        "downgrade my shipping", "I don't need express", "regular post will do", "ship it the cheap way",
        "downgrade it to standard", "slow shipping will do",
        "I want standard delivery", "regular shipping is fine",
    ],
    "redeem": [
        "apply coupon {}", "use the code {}", "I have a voucher, {}", "add the discount {}", "redeem {}",
        "my promo code is {}", "put coupon {} on it", "I want the {} discount",
        "redeem the voucher {}", "my coupon is {}",
        "apply the promo {}", "I have the discount code {}",
    ],
    "cancel": [
        "cancel my order", "call off the order", "I don't want the order any more", "stop the order",
        "scrap the whole order", "void my purchase", "cancel everything", "the order was a mistake",
        "call off my purchase", "stop the whole order",
        "I want the order cancelled", "scrap my purchase",
    ],
    "restore": [
        "restore my order", "bring my order back", "undo the cancellation", "reinstate the order",
        "I cancelled by mistake", "reopen my order", "I want the order after all", "revive my purchase",
        "reinstate my purchase", "undo my cancelled order",
        "I want the order restored", "bring back the purchase I cancelled",
    ],
    "subscribe": [
        "subscribe me", "sign me up for the newsletter", "I want your emails", "send me your news",
        "put me on the mailing list", "keep me posted on offers", "opt me in to emails",
        "start my newsletter",
        "sign me up for offers", "I want your newsletter",
        "I want to subscribe to the news", "opt me in to the mailing list",
    ],
    "unsubscribe": [
        "unsubscribe me", "stop the newsletter", "no more emails", "take me off the mailing list",
        "I don't want your news", "opt me out of offers", "cancel my newsletter", "quit emailing me",
        "no more newsletters", "opt me out of your emails",
        "I want to unsubscribe from the news", "stop sending me offers",
    ],
    "points": [
        "set my points to {}", "my balance should be {} points", "I should have {} points",
        "correct my points to {}", "make my loyalty score {}", "change my rewards to {}",
        "update my points to {}", "my loyalty total is really {}",
        "set my loyalty balance to {}", "my points are really {}",
        "my points should be {}", "correct my rewards total to {}",
    ],
    "unsupported": [
        "reset my password", "gift wrap my order", "call me on the phone", "send me an invoice",
        "change my credit card", "book a repair visit", "tell me your opening hours", "give me a job",
        "phone me tomorrow", "change my password",
        "wrap it as a gift", "update my credit card",
    ],
}  # fmt: skip

OPENINGS = [
    "I'm {}:", "This is {}:", "{} here:", "My name is {}:", "From {}:",
    "Hi, it's {}:", "{} writes:", "Hello, I am {}:",
    "It's {} here:", "Note from {}:",
    "Hi, this is {}:", "Message from {}:",
]  # fmt: skip
