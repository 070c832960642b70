from recipes.sft import SFTRecipe

if __name__ == "__main__":
    SFTRecipe.main()
